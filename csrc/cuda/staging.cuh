// Copies between global and shared memory, with a whole block, in 16-byte accesses.
//
// A tile lies in global memory as equally spaced runs. Threads take the aligned 16-byte packs that
// overlap the runs, so accesses are coalesced and wide for any length or alignment. Only a pack
// that hangs over the end of a run is moved element by element.
#pragma once

#include "cuda/launch.cuh"
#include "math/storage.h"

namespace fastexit::cuda {

constexpr int kTileThreads = 128;

// One cell is left empty after every 32, so that threads which step through shared memory by a
// power of two hit different banks.
FASTEXIT_INLINE unsigned skew(unsigned cell) { return cell + cell / kWarpSize; }

struct Runs {
  int count, length;
  int64_t run_stride, item_stride;  // In global memory.
  int run_pitch, item_pitch;        // In the plane.
};

// Numbers the pieces of all runs, and finds the run of a piece without an integer division.
struct PieceIndex {
  int per_run, total;
  float inverse;

  static __device__ __forceinline__ PieceIndex of(int per_run, int runs) {
    return {per_run, per_run * runs, __fdividef(1.0f, float(per_run))};
  }

  // Exact for the few thousand pieces of a tile: the half keeps the quotient far from an integer.
  __device__ __forceinline__ int run_of(int piece) const { return int((piece + 0.5f) * inverse); }
};

template <class Stored>
struct PackSite {
  static constexpr int kCount = Pack<Stored>::kCount;
  Stored* run;
  int first;  // The place in the run of the pack's first item; negative when it starts earlier.
  int cell;

  static __device__ __forceinline__ int items_past_alignment(const Stored* address) {
    return reinterpret_cast<uintptr_t>(address) % 16 / sizeof(Stored);
  }

  static __device__ __forceinline__ PieceIndex index(const Stored* origin, const Runs& runs) {
    const bool alike = runs.count == 1 || runs.run_stride % kCount == 0;
    const int lead = alike ? items_past_alignment(origin) : kCount - 1;
    return PieceIndex::of(ceil_div(lead + runs.length, kCount), runs.count);
  }

  static __device__ __forceinline__ PackSite find(Stored* origin, const Runs& runs,
                                                  const PieceIndex& packs, int pack) {
    const int number = packs.run_of(pack);
    Stored* const run = origin + number * runs.run_stride;
    const int first = (pack - number * packs.per_run) * kCount - items_past_alignment(run);
    return {run, first, number * runs.run_pitch + first * runs.item_pitch};
  }

  __device__ __forceinline__ bool is_whole(const Runs& runs) const {
    return first >= 0 && first + kCount <= runs.length;
  }

  template <class Visit>
  __device__ __forceinline__ void each_item(const Runs& runs, Visit visit) const {
#pragma unroll 1
    for (int k = larger(0, -first); k < smaller(kCount, runs.length - first); ++k) {
      visit(run[first + k], skew(cell + k * runs.item_pitch));
    }
  }
};

// For layouts with no unit stride.
template <class Stored, class Visit>
__device__ __forceinline__ void each_strided_item(Stored* origin, const Runs& runs, Visit visit) {
  const PieceIndex items = PieceIndex::of(runs.length, runs.count);
#pragma unroll 4
  for (int k = threadIdx.x; k < items.total; k += kTileThreads) {
    const int run = items.run_of(k), item = k - run * runs.length;
    visit(origin[run * runs.run_stride + item * runs.item_stride],
          skew(run * runs.run_pitch + item * runs.item_pitch));
  }
}

// Not inlined: a kernel stages up to six arrays, in three dtypes each.
template <class Stored>
__device__ __attribute__((noinline)) void stage_in(const Stored* origin, const Runs runs,
                                                   int plane_start) {
  using Site = PackSite<const Stored>;
  RealFor<Stored>* const plane = shared_memory<RealFor<Stored>>() + plane_start;
  const auto copy = [&](Stored item, unsigned cell) { plane[cell] = widen(item); };
  if (runs.item_stride != 1) return each_strided_item(origin, runs, copy);

  // A thread issues all the loads of a batch before it waits for the first.
  constexpr int kBatch = sizeof(Stored) == 2 ? 2 : 4;
  const PieceIndex packs = Site::index(origin, runs);
  for (int base = threadIdx.x; base < packs.total; base += kBatch * kTileThreads) {
    Pack<Stored> loaded[kBatch];
    int cells[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      cells[b] = -1;
      if (base + b * kTileThreads >= packs.total) continue;
      const Site site = Site::find(origin, runs, packs, base + b * kTileThreads);
      if (site.is_whole(runs)) {
        loaded[b] = load_pack(site.run + site.first);
        cells[b] = site.cell;
      } else {
        site.each_item(runs, copy);
      }
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (cells[b] < 0) continue;
#pragma unroll
      for (int k = 0; k < Site::kCount; ++k) {
        copy(loaded[b].items[k], skew(cells[b] + k * runs.item_pitch));
      }
    }
  }
}

template <class Stored>
__device__ __attribute__((noinline)) void stage_out(Stored* origin, const Runs runs,
                                                    int plane_start) {
  using Site = PackSite<Stored>;
  const RealFor<Stored>* const plane = shared_memory<RealFor<Stored>>() + plane_start;
  const auto copy = [&](Stored& item, unsigned cell) { item = narrow<Stored>(plane[cell]); };
  if (runs.item_stride != 1) return each_strided_item(origin, runs, copy);

  const PieceIndex packs = Site::index(origin, runs);
  for (int number = threadIdx.x; number < packs.total; number += kTileThreads) {
    const Site site = Site::find(origin, runs, packs, number);
    if (site.is_whole(runs)) {
      Pack<Stored> pack;
#pragma unroll
      for (int k = 0; k < Site::kCount; ++k) {
        copy(pack.items[k], skew(site.cell + k * runs.item_pitch));
      }
      store_pack(site.run + site.first, pack);
    } else {
      site.each_item(runs, copy);
    }
  }
}

}  // namespace fastexit::cuda
