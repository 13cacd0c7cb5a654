// Arguments of the kernels that keep the books of the adaptive loop.
#pragma once

#include "api/types.h"

namespace fastexit {

using RuntimeKernels = KernelList<>;

}  // namespace fastexit
