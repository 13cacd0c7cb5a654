// Stores a warp's 32 dense rows, one from each lane, so that each store fills whole sectors.
//
// A row of several units that its own lane stored would write a half to a seventh of each
// 32-byte sector at a time, and L2 takes as long over that as over a whole one. So the lanes first
// trade units, until neighbouring lanes hold neighbouring ones.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packed.cuh"

namespace fastexit::cuda {

template <class Unit>
__device__ __forceinline__ Unit unit_of_lane(Unit unit, unsigned lane) {
  if constexpr (std::is_same_v<Unit, uint4>) {
    return {unit_of_lane(unit.x, lane), unit_of_lane(unit.y, lane), unit_of_lane(unit.z, lane),
            unit_of_lane(unit.w, lane)};
  } else if constexpr (std::is_same_v<Unit, uint2>) {
    return {unit_of_lane(unit.x, lane), unit_of_lane(unit.y, lane)};
  } else {
    return static_cast<Unit>(__shfl_sync(0xffffffffu, unsigned{unit}, lane));
  }
}

// Every lane calls this, with its own row's address.
template <class Stored, int kItems>
__device__ __forceinline__ void store_with_warp(Stored* row, const Packed<Stored, kItems>& items) {
  using Unit = typename Packed<Stored, kItems>::Unit;
  constexpr unsigned kUnits = Packed<Stored, kItems>::kUnits;
  if constexpr (kUnits == 1) {
    items.store(row);
  } else if constexpr (kUnits == 2) {
    // Two neighbours write the first one's row together, and then the second one's.
    const unsigned lane = threadIdx.x % kWarpSize, odd = lane % 2;
    const Unit low = items.unit(0), high = items.unit(1);
    const Unit traded = unit_of_lane(odd ? low : high, lane ^ 1);
    Unit* const to = reinterpret_cast<Unit*>(row) - odd;
    __stwb(to, odd ? traded : low);
    __stwb(to + 2, odd ? high : traded);
  } else {
    // Unit s of lane l is number l * kUnits + s. Since kUnits is odd, it has an inverse modulo 32,
    // and exactly one lane's unit s belongs to each lane.
    constexpr unsigned kInverse = kUnits * kUnits * kUnits * kUnits * kUnits * kUnits * kUnits;
    static_assert(kUnits * kInverse % kWarpSize == 1);
    const unsigned lane = threadIdx.x % kWarpSize, turn = lane % kUnits;
    Unit held[kUnits];
#pragma unroll
    for (unsigned s = 0; s < kUnits; ++s) {
      held[s] = unit_of_lane(items.unit(s), (lane - s) * kInverse % kWarpSize);
    }
    // Number 32 * k + lane came as unit (32 * k + lane) % kUnits. Registers have no index, so they
    // are rotated by `turn` a bit at a time.
#pragma unroll
    for (unsigned bit = 1; bit < kUnits; bit *= 2) {
      Unit turned[kUnits];
#pragma unroll
      for (unsigned s = 0; s < kUnits; ++s) {
        const Unit stays = held[s], arrives = held[(s + bit) % kUnits];
        turned[s] = turn & bit ? arrives : stays;
      }
#pragma unroll
      for (unsigned s = 0; s < kUnits; ++s) held[s] = turned[s];
    }
    Unit* const to = reinterpret_cast<Unit*>(row) - lane * (kUnits - 1);
#pragma unroll
    for (unsigned k = 0; k < kUnits; ++k) __stwb(to + k * kWarpSize, held[k * kWarpSize % kUnits]);
  }
}

}  // namespace fastexit::cuda
