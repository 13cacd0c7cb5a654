// The entry points. Each op specializes `run` for its argument struct, once for CUDA and once for
// each instruction set.
#pragma once

namespace fastexit::cpu {

enum class Isa : int { kBaseline, kAvx2, kAvx512 };

// Ordered by severity, so that threads can combine theirs with a maximum.
enum class Status : int { kOk, kBadValue, kOutOfMemory };

template <Isa kIsa, class Args>
Status run(const Args& args, int threads);

}  // namespace fastexit::cpu

namespace fastexit::cuda {

// Null on success; otherwise CUDA's description of the failure.
using Error = const char*;

Error set_device(int device);

// Fails when the driver is too old for this build, or the build has no code for the card.
Error probe_device();

template <class Args>
Error run(const Args& args, void* stream);

}  // namespace fastexit::cuda
