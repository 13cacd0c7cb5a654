// Loads and stores of one thread's share of a row.
#pragma once

#include "cuda/teams.cuh"

namespace fastexit::cuda {

// Elements in registers, as they lie in memory. Kept as halves, they would be unpacked right after
// each load, and so make the next load wait.
template <class Stored, int kPacks>
struct Packed {
  static constexpr int kWords = 4 * kPacks;
  unsigned words[kWords];

  // From `make(item)` for each item.
  template <class Make>
  static __device__ __forceinline__ Packed of(Make make) {
    Packed packed;
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      if constexpr (sizeof(Stored) == 2) {
        packed.words[k] = make(2 * k).bits | unsigned{make(2 * k + 1).bits} << 16;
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
    return widen(stored(item));
  }
};

// `kPacks` packs of a stretch of a row, interleaved with those of the rest of the team.
//
// The same elements go to the same thread at any alignment, so alignment does not change the bits.
template <class Stored, int kPacks>
struct Share {
  using Items = Packed<Stored, kPacks>;
  static constexpr int kPackSize = Pack<Stored>::kCount, kSize = kPacks * kPackSize;
  int64_t first;  // The position in the row of the first element.
  int step;       // From one pack to the next.
  int left;       // From the first element to the row's end, or enough to cover the share.

  __device__ __forceinline__ Share(const Member& member, int64_t stretch, int64_t length)
      : first((stretch * kPacks * member.lanes + member.lane) * kPackSize),
        step(member.lanes * kPackSize),
        left(static_cast<int>(smaller<int64_t>(length - first, kPacks * step))) {}

  __device__ __forceinline__ int offset(int item) const {
    return item / kPackSize * step + item % kPackSize;
  }

  __device__ __forceinline__ bool moves_in_packs(const Stored* row) const {
    return reinterpret_cast<uintptr_t>(row) % sizeof(uint4) == 0 && left % kPackSize == 0;
  }

  __device__ __forceinline__ Items load(const Stored* row, Stored padding = {}) const {
    const Stored* const from = row + first;
    if (!moves_in_packs(row)) {
      return Items::of(
          [&](int item) { return offset(item) < left ? from[offset(item)] : padding; });
    }
    Items items = Items::of([&](int) { return padding; });
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      unsigned* const words = items.words + 4 * k;
      uint4 pack{words[0], words[1], words[2], words[3]};
      if (k * step < left) pack = __ldg(reinterpret_cast<const uint4*>(from + k * step));
      words[0] = pack.x, words[1] = pack.y, words[2] = pack.z, words[3] = pack.w;
    }
    return items;
  }

  __device__ __forceinline__ void store(Stored* row, const Items& items) const {
    Stored* const to = row + first;
    if (moves_in_packs(row)) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const unsigned* const words = items.words + 4 * k;
        // The compiler would split a plain store, to share code with the other branch.
        const uint4 pack{words[0], words[1], words[2], words[3]};
        if (k * step < left) __stwb(reinterpret_cast<uint4*>(to + k * step), pack);
      }
    } else {
#pragma unroll
      for (int item = 0; item < kSize; ++item) {
        if (offset(item) < left) to[offset(item)] = items.stored(item);
      }
    }
  }
};

}  // namespace fastexit::cuda
