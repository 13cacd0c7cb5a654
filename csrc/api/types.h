// What every op's arguments are made of. Python gives a struct as a dict, and an enum by name.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTEXIT_INLINE __host__ __device__ __forceinline__
#else
#define FASTEXIT_INLINE inline __attribute__((always_inline))
#endif
#define FASTEXIT_INLINE_LAMBDA __attribute__((always_inline))

// The members that Python gives. Its dict must have these keys and no others.
#define FASTEXIT_FIELDS(...)          \
  template <class Visit>              \
  void fields(Visit visit) {          \
    visit(#__VA_ARGS__, __VA_ARGS__); \
  }

namespace fastexit {

enum class Dtype : int { kFloat16, kBFloat16, kFloat32, kFloat64 };
constexpr const char* names_of(Dtype) { return "float16, bfloat16, float32, float64"; }

// A [rows, rounds] array. Strides count elements. Null data means absent.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t row_stride;
  int64_t round_stride;

  FASTEXIT_FIELDS(data, dtype, row_stride, round_stride)
};

// One float32 or float64 value a row. Null data means absent.
struct Column {
  const void* data;
  Dtype dtype;
  int64_t stride;

  FASTEXIT_FIELDS(data, dtype, stride)
};

// An op family's argument structs. Each has a `kName` for its Python function, and an `elements()`
// that says roughly how much work a call is. One that needs scratch memory has `prepare(host)`,
// which runs before the launch and may ask `host.on_cuda` and call `host.reserve(pointer, bytes)`.
template <class... Args>
struct KernelList {};

template <class T>
FASTEXIT_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace fastexit
