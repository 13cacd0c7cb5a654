// CUDA's Tile for any job of math/row_scan.h. A block stages a tile in shared memory, and a thread
// scans one row of it at a time.
#pragma once

#include "cuda/row_lane.cuh"
#include "cuda/staging.cuh"
#include "math/row_scan.h"

namespace fastexit::cuda {

constexpr int kMaxCheckpoints = 128;

// A tile has more rows than threads only when it holds whole rows, so that a thread never has to
// keep the state of two rows.
struct TileShape {
  int rows, chunk_rounds;
  int row_pitch, round_pitch;  // A plane is ordered as the gates are.
  int plane_size;
};

template <class Real>
struct StagedLane : RowLane<Real> {
  static constexpr int kFixedRounds = 0;
  Real* cells;  // The row's first, in plane 0.
  int plane_size, round_pitch;

  FASTEXIT_INLINE Real& at(int plane, int i) const {
    return cells[plane * plane_size + i * round_pitch];
  }
  FASTEXIT_INLINE Real get(int plane, int i) const { return at(plane, i); }
  FASTEXIT_INLINE void set(int plane, int i, Real value) const { at(plane, i) = value; }
};

template <class Real>
struct StagedTile {
  using Value = Real;
  using Lane = StagedLane<Real>;

  template <class State>
  struct PerLane {
    State state;
    FASTEXIT_INLINE State& operator[](const Lane&) { return state; }
  };

  // In the thread's local memory, which the hardware interleaves, so these coalesce too.
  template <class Prefix>
  struct Checkpoints {
    Prefix saved[kMaxCheckpoints];
    FASTEXIT_INLINE explicit Checkpoints(StagedTile&) {}
    FASTEXIT_INLINE Prefix& at(const Lane&, int chunk) { return saved[chunk]; }
  };

  TileShape shape;
  int64_t first_row;
  int rows;

  __device__ __forceinline__ StagedTile(TileShape shape, int64_t all_rows)
      : shape(shape),
        first_row(int64_t{blockIdx.x} * shape.rows),
        rows(static_cast<int>(smaller<int64_t>(shape.rows, all_rows - first_row))) {}

  __device__ __forceinline__ int chunk_rounds() const { return shape.chunk_rounds; }
  __device__ __forceinline__ void turn_back() const {}
  __device__ __forceinline__ void barrier() const { __syncthreads(); }
  __device__ __forceinline__ bool barrier_all(bool condition) const {
    return __syncthreads_and(condition);
  }

  template <class Body>
  __device__ __forceinline__ void each_lane(Body body) const {
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += kTileThreads) {
      Lane lane{{first_row + row},
                shared_memory<Real>() + row * shape.row_pitch,
                shape.plane_size,
                shape.round_pitch};
      body(lane);
    }
  }

  __device__ __forceinline__ Runs runs_of(const Matrix& matrix, int rounds) const {
    Runs runs{
        rows, rounds, matrix.row_stride, matrix.round_stride, shape.row_pitch, shape.round_pitch};
    if (rounds == 1 || (rows > 1 && matrix.row_stride < matrix.round_stride)) {
      runs = {rounds,         rows, matrix.round_stride, matrix.row_stride, shape.round_pitch,
              shape.row_pitch};
    }
    // Dense short rows are one long run.
    if (runs.count == 1 || (runs.run_stride == runs.length * runs.item_stride &&
                            runs.run_pitch == runs.length * runs.item_pitch)) {
      runs = {1, runs.length * runs.count, 0, runs.item_stride, 0, runs.item_pitch};
    }
    return runs;
  }

  template <class Stored>
  __device__ __forceinline__ Stored* origin(const Matrix& matrix, Chunk chunk) const {
    return static_cast<Stored*>(matrix.data) + first_row * matrix.row_stride +
           chunk.first * matrix.round_stride;
  }

  template <class AnyMatrix>
  __device__ __forceinline__ void load(const AnyMatrix& matrix, int plane, Chunk chunk) const {
    const Runs runs = runs_of(matrix, chunk.count);
    with_storage_of<Real>(matrix, [&](auto stored) {
      stage_in(origin<const decltype(stored)>(matrix, chunk), runs, plane * shape.plane_size);
    });
  }

  template <class AnyMatrix>
  __device__ __forceinline__ void store(const AnyMatrix& matrix, int plane, Chunk chunk) const {
    const Runs runs = runs_of(matrix, chunk.count);
    with_storage_of<Real>(matrix, [&](auto stored) {
      stage_out(origin<decltype(stored)>(matrix, chunk), runs, plane * shape.plane_size);
    });
  }
};

}  // namespace fastexit::cuda
