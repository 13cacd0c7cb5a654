// Arguments of the kernels that compute label-free signals.
#pragma once

#include "api/types.h"

namespace fastexit {

using SignalKernels = KernelList<>;

}  // namespace fastexit
