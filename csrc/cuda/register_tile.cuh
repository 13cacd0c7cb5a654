// CUDA's Tile for short rows. A thread keeps its rows' planes in registers, so it needs no shared
// memory and no barrier.
//
// Layout and dtype are branches that a whole launch takes alike. Compiling them apart would save a
// few instructions an array, and make six times the instances.
#pragma once

#include "cuda/row_lane.cuh"
#include "cuda/warp_store.cuh"
#include "math/row_scan.h"

namespace fastexit::cuda {

template <int kRounds, int kPlanes>
struct RegisterLane : RowLane<float> {
  static constexpr int kFixedRounds = kRounds;
  float cells[kPlanes][kRounds];

  FASTEXIT_INLINE float get(int plane, int i) const { return cells[plane][i]; }
  FASTEXIT_INLINE void set(int plane, int i, float value) { cells[plane][i] = value; }
};

// A thread's kRows rows are a block's width apart, so that a warp's are always neighbours.
template <int kRounds, int kPlanes, int kRows>
struct RegisterTile {
  using Lane = RegisterLane<kRounds, kPlanes>;
  Lane lanes[kRows] = {};
  bool warp_is_whole;

  // `row` exists. One of the others that does not is replaced by it.
  __device__ __forceinline__ RegisterTile(int64_t row, int64_t all_rows)
      : warp_is_whole((row | (kWarpSize - 1)) < all_rows) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      lanes[k].row = k == 0 || row + k * kTileThreads >= all_rows ? row : row + k * kTileThreads;
    }
  }

  __device__ __forceinline__ void barrier() const {}

  template <class Body>
  __device__ __forceinline__ void each_lane(Body body) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) body(lanes[k]);
  }

  __device__ __forceinline__ void load(const RealMatrix& matrix, int plane, Chunk) {
    Row<float> rows[kRows];
    read(matrix, rows);
    fill<float>(plane, rows);
  }

  // The two half types share their loads and stores, which are most of the code.
  __device__ __forceinline__ void load(const Matrix& matrix, int plane, Chunk chunk) {
    if (matrix.dtype == Dtype::kFloat32) return load(RealMatrix{matrix}, plane, chunk);
    Row<BFloat16> rows[kRows];
    read(matrix, rows);
    matrix.dtype == Dtype::kBFloat16 ? fill<BFloat16>(plane, rows) : fill<Float16>(plane, rows);
  }

  __device__ __forceinline__ void store(const RealMatrix& matrix, int plane, Chunk) const {
    write(matrix, narrowed<float, float>(plane));
  }

  __device__ __forceinline__ void store(const Matrix& matrix, int plane, Chunk chunk) const {
    if (matrix.dtype == Dtype::kFloat32) return store(RealMatrix{matrix}, plane, chunk);
    write(matrix, matrix.dtype == Dtype::kBFloat16 ? narrowed<BFloat16, BFloat16>(plane)
                                                   : narrowed<Float16, BFloat16>(plane));
  }

 private:
  template <class Stored>
  using Row = Packed<Stored, kRounds>;

  template <class Stored>
  static __device__ __forceinline__ bool is_dense(const Matrix& matrix) {
    return (matrix.round_stride == 1) & (matrix.row_stride == kRounds) &
           is_aligned<Row<Stored>::kUnitBytes>(matrix.data);
  }

  // Any other layout goes item by item. When rounds come first, a warp's items are neighbours.
  template <class Stored>
  __device__ __forceinline__ void read(const Matrix& matrix, Row<Stored> (&rows)[kRows]) const {
    const Stored* const data = static_cast<const Stored*>(matrix.data);
    if constexpr (Row<Stored>::kUnits < kRounds) {
      if (is_dense<Stored>(matrix)) {
#pragma unroll
        for (int k = 0; k < kRows; ++k) rows[k] = Row<Stored>::load(data + lanes[k].row * kRounds);
        return;
      }
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const Stored* from = data + lanes[k].row * matrix.row_stride;
      Stored items[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i, from += matrix.round_stride) items[i] = *from;
      rows[k] = Row<Stored>::of([&](int i) { return items[i]; });
    }
  }

  template <class Stored>
  __device__ __forceinline__ void write(const Matrix& matrix, const Row<Stored>& row) const {
    static_assert(kRows == 1);
    Stored* const data = static_cast<Stored*>(matrix.data);
    if (is_dense<Stored>(matrix) & (Row<Stored>::kUnits == 1 || warp_is_whole)) {
      return store_with_warp(data + lanes[0].row * kRounds, row);
    }
    Stored* to = data + lanes[0].row * matrix.row_stride;
#pragma unroll
    for (int i = 0; i < kRounds; ++i, to += matrix.round_stride) *to = row.stored(i);
  }

  template <class Stored, class Bits>
  __device__ __forceinline__ void fill(int plane, const Row<Bits> (&rows)[kRows]) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const auto row = bit_cast<Row<Stored>>(rows[k]);
#pragma unroll
      for (int i = 0; i < kRounds; ++i) lanes[k].set(plane, i, row[i]);
    }
  }

  template <class Stored, class Bits>
  __device__ __forceinline__ Row<Bits> narrowed(int plane) const {
    return bit_cast<Row<Bits>>(
        Row<Stored>::of([&](int i) { return narrow<Stored>(lanes[0].get(plane, i)); }));
  }
};

}  // namespace fastexit::cuda
