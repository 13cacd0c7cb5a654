// What every op's arguments are made of. A struct that Python fills lists its members in
// `fields`, in the order of the tuple that Python passes.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTEXIT_INLINE __host__ __device__ __forceinline__
#else
#define FASTEXIT_INLINE inline __attribute__((always_inline))
#endif
#define FASTEXIT_INLINE_LAMBDA __attribute__((always_inline))

namespace fastexit {

enum class Dtype : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

// A [rows, rounds] array. Strides count elements. Null data means absent.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t row_stride;
  int64_t round_stride;

  template <class Visit>
  void fields(Visit visit) {
    visit(data, dtype, row_stride, round_stride);
  }
};

// One float32 or float64 value a row. Null data means absent.
struct Column {
  const void* data;
  Dtype dtype;
  int64_t stride;

  template <class Visit>
  void fields(Visit visit) {
    visit(data, dtype, stride);
  }
};

// An op family's argument structs. Each has `fields`, a `kName` for its Python function, and an
// `elements()` that says roughly how much work a call is.
template <class... Args>
struct KernelList {};

template <class T>
FASTEXIT_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace fastexit
