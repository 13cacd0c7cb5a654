// CUDA's Tile for rows that are too long for registers, and short enough that each thread of a
// block keeps a whole one in shared memory.
//
// The staged tile spends more on finding its cells and testing the window than on the arithmetic.
// This one serves the plain window and dense arrays alone, and has one order of cells: a row's
// rounds are neighbours.
#pragma once

#include <optional>

#include "cuda/row_lane.cuh"
#include "cuda/staging.cuh"
#include "math/fixed_rounds.h"
#include "math/gate_scan.h"

namespace fastexit::cuda {

// With twice as many, the four planes of a backward pass over 32 rounds would not fit.
constexpr int kMediumRows = 64;
constexpr int kLeastMediumRounds = 9, kMostMediumRounds = 64;

struct MediumShape {
  static constexpr int kFractionBits = 20;
  unsigned whole_tiles, rows_left_over;
  int rounds, pitch;
  unsigned padding_an_item;  // In fixed point, which is exact for a tile's 4096 items.

  FASTEXIT_INLINE int plane_size() const { return kMediumRows * pitch; }
  size_t bytes(int planes) const { return sizeof(float) * plane_size() * planes; }
};

// Stands in for the tile on the host, to see how each of a scan's arrays lies.
struct MediumLayouts {
  int rounds;
  bool all_fit = true, any_rounds_last = false;

  FASTEXIT_INLINE void load(const Matrix& matrix, int, Chunk) {
    if (matrix.round_stride == 1) {
      all_fit &= matrix.row_stride == rounds && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
      any_rounds_last = true;
    } else {
      all_fit &= matrix.row_stride <= 1 && matrix.round_stride <= UINT32_MAX;
    }
  }

  FASTEXIT_INLINE void store(const Matrix& matrix, int plane, Chunk chunk) {
    load(matrix, plane, chunk);
  }
};

// Nothing, if this tile does not serve the job.
template <class Scan>
std::optional<MediumShape> choose_medium_shape(const Scan& op) {
  const int rounds = op.rounds();
  if (!kFixedForms<Scan> || !op.has_plain_window()) return {};
  if (rounds < kLeastMediumRounds || rounds > kMostMediumRounds) return {};
  MediumLayouts layouts{rounds};
  op.load(layouts, Chunk{}, kScanPass);
  op.store(layouts, Chunk{});
  // An odd pitch puts a warp's rows in different banks. Where a pack could hold the ends of two
  // rows they stay dense, and at worst four share a bank.
  const int pitch = layouts.any_rounds_last && rounds % 8 ? rounds : rounds | 1;
  const MediumShape shape{
      unsigned(op.gates.rows / kMediumRows), unsigned(op.gates.rows % kMediumRows), rounds, pitch,
      unsigned(ceil_div((pitch - rounds) << MediumShape::kFractionBits, rounds))};
  if (!layouts.all_fit || shape.bytes(op.planes) > kMaxSharedBytes) return {};
  return shape;
}

struct MediumLane : RowLane<float> {
  static constexpr int kFixedRounds = 0;
  float* cells;  // The row's first, in plane 0.
  int plane_size;

  FASTEXIT_INLINE float get(int plane, int i) const { return (cells + plane * plane_size)[i]; }
  FASTEXIT_INLINE void set(int plane, int i, float value) const {
    (cells + plane * plane_size)[i] = value;
  }
};

// Applies the plain window to the data, so that no round has to test it: the last gate becomes a
// certain stop, and its gradient 0. A row gets the same bits as from the window.
template <class Scan>
struct WindowlessScan : Scan {
  FASTEXIT_INLINE explicit WindowlessScan(const Scan& op) : Scan(op) {
    this->fix_plain_window(this->rounds());
    this->gates.tail = Tail::kDrop;
  }

  FASTEXIT_INLINE auto start(MediumLane& lane) const {
    lane.set(Scan::kGatePlane, this->rounds() - 1, Scan::kCertainStop);
    auto state = Scan::start(lane);
    state.window.is_applied = true;
    return state;
  }

  template <class State>
  FASTEXIT_INLINE void finish(MediumLane& lane, const State& state) const {
    Scan::finish(lane, state);
    if constexpr (Scan::kReverse) lane.set(Scan::kGatePlane, this->rounds() - 1, 0);
  }
};

// A whole tile of an array whose rows or rounds are made of aligned packs. Its items are numbered
// as they lie in memory.
template <class Stored, bool kRoundsFirst>
struct MediumPacks {
  static constexpr unsigned kCount = kPackItems<Stored>, kStep = kMediumRows * kCount;
  Stored* origin;
  unsigned round_stride;
  float* plane;
  MediumShape shape;

  __device__ __forceinline__ Stored* address(unsigned item) const {
    if constexpr (!kRoundsFirst) return origin + item;
    return origin + own_row() + uint64_t{item / kMediumRows} * round_stride;
  }

  __device__ __forceinline__ float* cell(unsigned item) const {
    if constexpr (kRoundsFirst) return plane + own_row() * shape.pitch + item / kMediumRows;
    return plane + item + (item * shape.padding_an_item >> MediumShape::kFractionBits);
  }

  // With the rounds first, all of a thread's packs start at this row.
  __device__ __forceinline__ unsigned own_row() const { return threadIdx.x * kCount % kMediumRows; }
  __device__ __forceinline__ int item_pitch() const { return kRoundsFirst ? shape.pitch : 1; }
  __device__ __forceinline__ bool has_aligned_cells() const {
    return !kRoundsFirst && !shape.padding_an_item;
  }

  // A thread issues the loads of 16 items before it waits for the first.
  __device__ __forceinline__ void load() const {
    constexpr unsigned kBatch = 16 / kCount;
    const unsigned total = kMediumRows * shape.rounds;
    unsigned base = threadIdx.x * kCount;
#pragma unroll 1
    do {
      PackCells<Stored> loaded[kBatch];
      float* cells[kBatch];
#pragma unroll
      for (unsigned b = 0; b < kBatch; ++b) {
        // Past the end, the first pack is copied again. Behind a branch, a load would be put off.
        const unsigned item = b == 0 || base + b * kStep >= total ? base : base + b * kStep;
        const auto pack = Packed<Stored, kCount>::load(address(item));
#pragma unroll
        for (unsigned k = 0; k < kCount; ++k) loaded[b].values[k] = pack[k];
        cells[b] = cell(item);
      }
      if (has_aligned_cells()) {
#pragma unroll
        for (unsigned b = 0; b < kBatch; ++b) {
          *reinterpret_cast<PackCells<Stored>*>(cells[b]) = loaded[b];
        }
      } else {
#pragma unroll
        for (unsigned k = 0; k < kBatch * kCount; ++k) {
          cells[k / kCount][int(k % kCount) * item_pitch()] = loaded[k / kCount].values[k % kCount];
        }
      }
    } while ((base += kBatch * kStep) < total);
  }

  __device__ __forceinline__ void store() const {
    const unsigned total = kMediumRows * shape.rounds;
    unsigned item = threadIdx.x * kCount;
#pragma unroll 1
    do {
      const float* const from = cell(item);
      PackCells<Stored> pack;
      if (has_aligned_cells()) {
        pack = *reinterpret_cast<const PackCells<Stored>*>(from);
      } else {
#pragma unroll
        for (int k = 0; k < int{kCount}; ++k) pack.values[k] = from[k * item_pitch()];
      }
      const auto narrowed = [&](int k) { return narrow<Stored>(pack.values[k]); };
      Packed<Stored, kCount>::of(narrowed).store(address(item));
    } while ((item += kStep) < total);
  }
};

struct MediumTile {
  MediumShape shape;
  int64_t first_row;
  bool is_whole, has_row;
  MediumLane lane;

  __device__ __forceinline__ explicit MediumTile(MediumShape shape)
      : shape(shape),
        first_row(int64_t{blockIdx.x} * kMediumRows),
        is_whole(blockIdx.x < shape.whole_tiles),
        has_row(is_whole | (threadIdx.x < shape.rows_left_over)),
        lane{{first_row + threadIdx.x},
             shared_memory<float>() + threadIdx.x * shape.pitch,
             shape.plane_size()} {}

  __device__ __forceinline__ void barrier() const { __syncthreads(); }

  template <class Body>
  __device__ __forceinline__ void each_lane(Body body) {
    if (has_row) body(lane);
  }

  template <class AnyMatrix>
  __device__ __forceinline__ void load(const AnyMatrix& matrix, int plane, Chunk) const {
    move(
        matrix, plane, [](const auto& packs) { packs.load(); },
        [](auto& item, float& cell) { cell = widen(item); });
  }

  template <class AnyMatrix>
  __device__ __forceinline__ void store(const AnyMatrix& matrix, int plane, Chunk) const {
    move(
        matrix, plane, [](const auto& packs) { packs.store(); },
        [](auto& item, float& cell) { item = narrow<std::decay_t<decltype(item)>>(cell); });
  }

 private:
  template <class AnyMatrix, class MovePacks, class MoveItem>
  __device__ __forceinline__ void move(const AnyMatrix& matrix, int plane, MovePacks move_packs,
                                       MoveItem move_item) const {
    const unsigned row_stride = matrix.row_stride, round_stride = matrix.round_stride;
    float* const cells = shared_memory<float>() + plane * shape.plane_size();
    with_storage_of<float>(matrix, [&](auto stored) {
      using Stored = decltype(stored);
      Stored* const data = static_cast<Stored*>(matrix.data);
      if (is_whole & (round_stride == 1)) {
        move_packs(MediumPacks<Stored, false>{data + first_row * row_stride, 1, cells, shape});
      } else if (is_whole & (row_stride == 1) & (round_stride % kPackItems<Stored> == 0) &
                 is_aligned<16>(data)) {
        move_packs(MediumPacks<Stored, true>{data + first_row, round_stride, cells, shape});
      } else if (has_row) {
        // A thread moves its own row. When rounds come first, a warp's items are neighbours.
        Stored* item = data + lane.row * row_stride;
#pragma unroll kLoadBatch
        for (int i = 0; i < shape.rounds; ++i, item += round_stride) {
          move_item(*item, (lane.cells + plane * shape.plane_size())[i]);
        }
      }
    });
  }
};

}  // namespace fastexit::cuda
