// Copies between global and shared memory, with a whole block.
//
// A tile lies in global memory as equally spaced runs. Where those are made of aligned 16-byte
// packs, a thread moves a pack at a time. Otherwise neighbouring threads move neighbouring items.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packed.cuh"

namespace fastexit::cuda {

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

// Where a pack is. Its cells are consecutive: it starts at a multiple of its length, which divides
// 32, so no empty cell falls inside it.
template <class Stored>
struct PackSite {
  static constexpr int kCount = kPackItems<Stored>;
  Stored* items;
  unsigned cell;

  static __device__ __forceinline__ bool suits(const Stored* origin, const Runs& runs) {
    const int spacing = runs.count == 1 ? 0 : int(runs.run_stride) | runs.run_pitch;
    return runs.item_stride == 1 && runs.item_pitch == 1 && is_aligned<16>(origin) &&
           (spacing | runs.length) % kCount == 0;
  }

  static __device__ __forceinline__ PackSite find(Stored* origin, const Runs& runs,
                                                  const PieceIndex& packs, int pack) {
    const int run = packs.run_of(pack), first = (pack - run * packs.per_run) * kCount;
    return {origin + run * runs.run_stride + first, skew(run * runs.run_pitch + first)};
  }
};

// A thread issues all the loads of a batch before it waits for the first.
constexpr int kLoadBatch = 4;

struct ItemSite {
  int64_t offset;
  unsigned cell;

  static __device__ __forceinline__ ItemSite find(const Runs& runs, const PieceIndex& items,
                                                  int number) {
    const int run = items.run_of(number), item = number - run * runs.length;
    return {run * runs.run_stride + item * runs.item_stride,
            skew(run * runs.run_pitch + item * runs.item_pitch)};
  }
};

// Not inlined: a kernel stages up to six arrays, in three dtypes each.
template <class Stored>
__device__ __attribute__((noinline)) void stage_in(const Stored* origin, const Runs runs,
                                                   int plane_start) {
  using Site = PackSite<const Stored>;
  RealFor<Stored>* const plane = shared_memory<RealFor<Stored>>() + plane_start;
  if (!Site::suits(origin, runs)) {
    const PieceIndex items = PieceIndex::of(runs.length, runs.count);
#pragma unroll kLoadBatch
    for (int k = threadIdx.x; k < items.total; k += kTileThreads) {
      const ItemSite site = ItemSite::find(runs, items, k);
      plane[site.cell] = widen(origin[site.offset]);
    }
    return;
  }
  const PieceIndex packs = PieceIndex::of(unsigned(runs.length) / Site::kCount, runs.count);
#pragma unroll 1
  for (int base = threadIdx.x; base < packs.total; base += kLoadBatch * kTileThreads) {
    Packed<Stored, Site::kCount> loaded[kLoadBatch];
    unsigned cells[kLoadBatch];
#pragma unroll
    for (int b = 0; b < kLoadBatch; ++b) {
      // Past the end, the first pack is read again, which costs less than a branch.
      const int pack = base + b * kTileThreads;
      const Site site = Site::find(origin, runs, packs, pack < packs.total ? pack : base);
      loaded[b] = Packed<Stored, Site::kCount>::load(site.items);
      cells[b] = site.cell;
    }
#pragma unroll
    for (int b = 0; b < kLoadBatch; ++b) {
      if (base + b * kTileThreads >= packs.total) break;
      RealFor<Stored>* const to = plane + cells[b];
#pragma unroll
      for (int k = 0; k < Site::kCount; ++k) to[k] = loaded[b][k];
    }
  }
}

template <class Stored>
__device__ __attribute__((noinline)) void stage_out(Stored* origin, const Runs runs,
                                                    int plane_start) {
  using Site = PackSite<Stored>;
  const RealFor<Stored>* const plane = shared_memory<RealFor<Stored>>() + plane_start;
  if (!Site::suits(origin, runs)) {
    const PieceIndex items = PieceIndex::of(runs.length, runs.count);
#pragma unroll 1
    for (int k = threadIdx.x; k < items.total; k += kTileThreads) {
      const ItemSite site = ItemSite::find(runs, items, k);
      origin[site.offset] = narrow<Stored>(plane[site.cell]);
    }
    return;
  }
  const PieceIndex packs = PieceIndex::of(unsigned(runs.length) / Site::kCount, runs.count);
#pragma unroll 1
  for (int pack = threadIdx.x; pack < packs.total; pack += kTileThreads) {
    const Site site = Site::find(origin, runs, packs, pack);
    const RealFor<Stored>* const from = plane + site.cell;
    const auto items =
        Packed<Stored, Site::kCount>::of([&](int k) { return narrow<Stored>(from[k]); });
    items.store(site.items);
  }
}

}  // namespace fastexit::cuda
