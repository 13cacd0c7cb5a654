// Arguments of the kernels that combine hidden states.
#pragma once

#include "api/types.h"

namespace fastexit {

using StateKernels = KernelList<>;

}  // namespace fastexit
