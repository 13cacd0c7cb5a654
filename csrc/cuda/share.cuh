// Loads and stores of one thread's share of a row.
#pragma once

#include "cuda/packed.cuh"
#include "cuda/teams.cuh"

namespace fastexit::cuda {

// `kPacks` packs of a stretch of a row, interleaved with those of the rest of the team.
//
// The same elements go to the same thread at any alignment, so alignment does not change the bits.
template <class Stored, int kPacks>
struct Share {
  static constexpr int kPackSize = kPackItems<Stored>, kSize = kPacks * kPackSize;
  using Items = Packed<Stored, kSize>;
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
    return is_aligned<16>(row) && left % kPackSize == 0;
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

  // For a whole warp, and a share that is aligned and lies inside its row.
  static __device__ __forceinline__ Items load_whole(const Stored* from) {
    Items items;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const auto pack = Packed<Stored, kPackSize>::load(from + k * kWarpSize * kPackSize);
#pragma unroll
      for (int word = 0; word < 4; ++word) items.words[4 * k + word] = pack.words[word];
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
