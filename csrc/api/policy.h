// Arguments of the kernels that decide one round of a stopping policy.
#pragma once

#include "api/types.h"

namespace fastexit {

using PolicyKernels = KernelList<>;

}  // namespace fastexit
