// What lies between a layer's matmuls. Each takes torch one to three launches that cannot overlap.
#include "api/decode.h"
#include "cuda/overlap.cuh"
#include "cuda/packed.cuh"
#include "math/signals_readout.h"

namespace fastexit::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kItems = 8;

template <class Stored>
__device__ __forceinline__ Packed<Stored, kItems> read(const void* values, int64_t at) {
  return Packed<Stored, kItems>::template load<Caching::kUsual>(static_cast<const Stored*>(values) +
                                                                at);
}

template <class Stored, class Make>
__device__ __forceinline__ void write(void* values, int64_t at, Make make) {
  const auto narrowed = [&](int k) { return narrow<Stored>(make(k)); };
  Packed<Stored, kItems>::of(narrowed).store(static_cast<Stored*>(values) + at);
}

// A block takes a row.
template <class Stored>
__global__ void __launch_bounds__(kThreads) rms_norm_kernel(const DecodeRows args) {
  if (blockIdx.x == 0 && threadIdx.x == 0) prefetch(args.first, args.width * sizeof(Stored));
  let_the_next_kernel_start();
  wait_for_earlier_kernels();
  const int64_t start = blockIdx.x * args.width;
  float squares = 0;
  for (int64_t at = threadIdx.x * kItems; at < args.width; at += kThreads * kItems) {
    const auto x = read<Stored>(args.input, start + at);
#pragma unroll
    for (int k = 0; k < kItems; ++k) squares = multiply_add(x[k], x[k], squares);
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(0xffffffffu, squares, distance);
  }
  float* const of_warp = shared_memory<float>();
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) total += of_warp[w];
  const float factor = 1 / sqrtf(total / float(args.width) + float(args.eps));
  for (int64_t at = threadIdx.x * kItems; at < args.width; at += kThreads * kItems) {
    const auto x = read<Stored>(args.input, start + at), weight = read<Stored>(args.first, at);
    write<Stored>(args.output, start + at, [&](int k) { return x[k] * factor * weight[k]; });
  }
}

// A thread takes a pack.
template <class Stored, RowFunction kFunction>
__global__ void __launch_bounds__(kThreads) packs_kernel(const DecodeRows args) {
  let_the_next_kernel_start();
  wait_for_earlier_kernels();
  const unsigned at = (blockIdx.x * kThreads + threadIdx.x) * kItems, width = args.width;
  if (at >= args.rows * width) return;
  const auto x = read<Stored>(args.input, at);
  if constexpr (kFunction == RowFunction::kSwiglu) {
    const auto up = read<Stored>(args.first, at);
    write<Stored>(args.output, at, [&](int k) {
      const float small = softmax_weight(-magnitude(x[k]));
      return (x[k] < 0 ? x[k] * small : x[k]) / (small + 1) * up[k];
    });
  } else {
    const unsigned item = at % width, half = width / 2;
    const unsigned in_tables = at / width / unsigned(args.heads) * width + item;
    const auto swapped = read<Stored>(args.input, item < half ? at + half : at - half);
    const auto cos = read<Stored>(args.first, in_tables), sin = read<Stored>(args.second, in_tables);
    write<Stored>(args.output, at, [&](int k) { return x[k] * cos[k] + swapped[k] * sin[k]; });
  }
}

}  // namespace

template <>
Error run(const DecodeRows& args, void* stream) {
  Error error = nullptr;
  with_storage<float>(args.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (args.function == RowFunction::kRmsNorm) {
      error = launch_overlapped(rms_norm_kernel<Stored>, args.rows, kThreads,
                                kWarps * sizeof(float), stream, args);
    } else {
      error = launch_overlapped(
          args.function == RowFunction::kSwiglu ? packs_kernel<Stored, RowFunction::kSwiglu>
                                                : packs_kernel<Stored, RowFunction::kRotate>,
          ceil_div<int64_t>(args.elements(), kThreads * kItems), kThreads, 0, stream, args);
    }
  });
  return error;
}

}  // namespace fastexit::cuda
