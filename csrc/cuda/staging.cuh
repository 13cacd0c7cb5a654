// Copies between global and shared memory, with a whole block.
//
// A tile lies in global memory as equally spaced runs. Where those are made of aligned 16-byte
// packs, a thread moves a pack at a time. Otherwise neighbouring threads move neighbouring items.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packed.cuh"

namespace fastexit::cuda {

struct Runs {
  int count, length;
  int64_t run_stride, item_stride;  // In global memory.
  int run_pitch, item_pitch;        // In the plane.

  template <class Stored>
  __device__ __forceinline__ bool are_packs(const Stored* origin) const {
    return (item_stride == 1) & (item_pitch == 1) & is_aligned<16>(origin) &
           ((int(run_stride) | length) % kPackItems<Stored> == 0);
  }
};

struct Site {
  int64_t offset;  // In global memory.
  int cell;
};

// Numbers the pieces of all runs, and finds the run of a piece without an integer division.
template <int kItems>
struct Pieces {
  Runs runs;
  int per_run, total;
  float inverse;

  __device__ __forceinline__ explicit Pieces(const Runs& runs)
      : runs(runs),
        per_run(unsigned(runs.length) / kItems),
        total(per_run * runs.count),
        inverse(hardware_reciprocal(float(per_run))) {}

  // Exact for the few thousand pieces of a tile: the half keeps the quotient far from an integer.
  __device__ __forceinline__ Site operator[](int piece) const {
    const unsigned run = unsigned(::fmaf(float(piece), inverse, 0.5f * inverse));
    const unsigned item = (piece - run * per_run) * kItems;
    return {int64_t{run} * runs.run_stride + (kItems > 1 ? item : item * runs.item_stride),
            int(run * runs.run_pitch + (kItems > 1 ? item : item * runs.item_pitch))};
  }
};

// A thread issues all the loads of a batch before it waits for the first.
constexpr int kLoadBatch = 4;

// A pack's cells. Where they are aligned they move 16 bytes at a time, or else neighbouring threads
// would meet in the same banks. Where they are not, the odd pitch keeps the threads apart.
template <class Stored>
struct alignas(16) PackCells {
  RealFor<Stored> values[kPackItems<Stored>];

  static __device__ __forceinline__ bool are_aligned(const Runs& runs) {
    return runs.run_pitch % kPackItems<RealFor<Stored>> == 0;
  }
};

// Not inlined: a kernel stages up to six arrays, in three dtypes each.
template <class Stored>
__device__ __attribute__((noinline)) void stage_in(const Stored* origin, const Runs runs,
                                                   int plane_start) {
  constexpr int kCount = kPackItems<Stored>;
  RealFor<Stored>* const plane = shared_memory<RealFor<Stored>>() + plane_start;
  if (!runs.are_packs(origin)) {
    const Pieces<1> items(runs);
#pragma unroll kLoadBatch
    for (int k = threadIdx.x; k < items.total; k += kTileThreads) {
      plane[items[k].cell] = widen(origin[items[k].offset]);
    }
    return;
  }
  const Pieces<kCount> packs(runs);
#pragma unroll 1
  for (int base = threadIdx.x; base < packs.total; base += kLoadBatch * kTileThreads) {
    PackCells<Stored> loaded[kLoadBatch];
    RealFor<Stored>* cells[kLoadBatch];
#pragma unroll
    for (int b = 0; b < kLoadBatch; ++b) {
      // Past the end, the first pack is copied again. Behind a branch, a load would be put off.
      const int pack = base + b * kTileThreads;
      const Site site = packs[pack < packs.total ? pack : base];
      const auto items = Packed<Stored, kCount>::load(origin + site.offset);
#pragma unroll
      for (int k = 0; k < kCount; ++k) loaded[b].values[k] = items[k];
      cells[b] = plane + site.cell;
    }
    if (PackCells<Stored>::are_aligned(runs)) {
#pragma unroll
      for (int b = 0; b < kLoadBatch; ++b)
        *reinterpret_cast<PackCells<Stored>*>(cells[b]) = loaded[b];
    } else {
#pragma unroll
      for (int k = 0; k < kLoadBatch * kCount; ++k) {
        cells[k / kCount][k % kCount] = loaded[k / kCount].values[k % kCount];
      }
    }
  }
}

template <class Stored>
__device__ __attribute__((noinline)) void stage_out(Stored* origin, const Runs runs,
                                                    int plane_start) {
  constexpr int kCount = kPackItems<Stored>;
  const RealFor<Stored>* const plane = shared_memory<RealFor<Stored>>() + plane_start;
  if (!runs.are_packs(origin)) {
    const Pieces<1> items(runs);
#pragma unroll 1
    for (int k = threadIdx.x; k < items.total; k += kTileThreads) {
      origin[items[k].offset] = narrow<Stored>(plane[items[k].cell]);
    }
    return;
  }
  const Pieces<kCount> packs(runs);
#pragma unroll 1
  for (int pack = threadIdx.x; pack < packs.total; pack += kTileThreads) {
    const Site site = packs[pack];
    PackCells<Stored> cells;
    if (PackCells<Stored>::are_aligned(runs)) {
      cells = *reinterpret_cast<const PackCells<Stored>*>(plane + site.cell);
    } else {
#pragma unroll
      for (int k = 0; k < kCount; ++k) cells.values[k] = plane[site.cell + k];
    }
    const auto narrowed = [&](int k) { return narrow<Stored>(cells.values[k]); };
    Packed<Stored, kCount>::of(narrowed).store(origin + site.offset);
  }
}

}  // namespace fastexit::cuda
