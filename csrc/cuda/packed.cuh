// Elements in a thread's registers as they lie in memory, and the widest accesses that move them.
#pragma once

#include <cuda_runtime.h>

#include "math/storage.h"

namespace fastexit::cuda {

// A pack is the widest load or store that a thread can make.
template <class Stored>
constexpr int kPackItems = 16 / sizeof(Stored);

template <int kBytes>
__device__ __forceinline__ bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kBytes == 0;
}

// Kept as halves, the items would be unpacked right after each load, and so make the next one wait.
template <class Stored, int kItems>
struct Packed {
  static constexpr int kBytes = kItems * sizeof(Stored), kWords = (kBytes + 3) / 4;
  // The access that all of a dense array of these is aligned to.
  static constexpr int kUnitBytes = kBytes % 16 ? kBytes & -kBytes : 16;
  static constexpr int kUnits = kBytes / kUnitBytes;
  using Unit =
      std::conditional_t<(kUnitBytes > 4), std::conditional_t<kUnitBytes == 16, uint4, uint2>,
                         std::conditional_t<kUnitBytes == 4, unsigned, unsigned short>>;

  unsigned words[kWords];

  // From `make(item)` for each item.
  template <class Make>
  static __device__ __forceinline__ Packed of(Make make) {
    Packed packed;
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      if constexpr (sizeof(Stored) == 2) {
        const unsigned high = 2 * k + 1 < kItems ? make(2 * k + 1).bits : 0;
        packed.words[k] = make(2 * k).bits | high << 16;
      } else if constexpr (sizeof(Stored) == 4) {
        packed.words[k] = bit_cast<unsigned>(make(k));
      } else {
        packed.words[k] = static_cast<unsigned>(bit_cast<uint64_t>(make(k / 2)) >> k % 2 * 32);
      }
    }
    return packed;
  }

  __device__ __forceinline__ Stored stored(int item) const {
    if constexpr (sizeof(Stored) == 2) {
      return {static_cast<uint16_t>(words[item / 2] >> item % 2 * 16)};
    } else if constexpr (sizeof(Stored) == 4) {
      return bit_cast<Stored>(words[item]);
    } else {
      return bit_cast<Stored>(words[2 * item] | uint64_t{words[2 * item + 1]} << 32);
    }
  }

  __device__ __forceinline__ RealFor<Stored> operator[](int item) const {
    if constexpr (std::is_same_v<Stored, BFloat16>) {
      const unsigned word = words[item / 2];
      return bit_cast<float>(item % 2 ? word & 0xffff0000u : word << 16);
    } else {
      return widen(stored(item));
    }
  }

  __device__ __forceinline__ Unit unit(int k) const {
    if constexpr (kUnitBytes == 16) {
      return {words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3]};
    } else if constexpr (kUnitBytes == 8) {
      return {words[2 * k], words[2 * k + 1]};
    } else if constexpr (kUnitBytes == 4) {
      return words[k];
    } else {
      return stored(k).bits;
    }
  }

  // `from` is aligned to a Unit. Intrinsics, since the compiler may split a plain access.
  static __device__ __forceinline__ Packed load(const Stored* from) {
    static_assert(kUnitBytes >= 4, "an odd number of halves is read one by one");
    Packed packed;
#pragma unroll
    for (int k = 0; k < kUnits; ++k) {
      const Unit unit = __ldg(reinterpret_cast<const Unit*>(from) + k);
      unsigned* const to = packed.words + k * kUnitBytes / 4;
      if constexpr (kUnitBytes == 4) {
        to[0] = unit;
      } else {
        to[0] = unit.x, to[1] = unit.y;
        if constexpr (kUnitBytes == 16) to[2] = unit.z, to[3] = unit.w;
      }
    }
    return packed;
  }

  __device__ __forceinline__ void store(Stored* to) const {
#pragma unroll
    for (int k = 0; k < kUnits; ++k) __stwb(reinterpret_cast<Unit*>(to) + k, unit(k));
  }
};

}  // namespace fastexit::cuda
