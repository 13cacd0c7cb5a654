// The CPU's Tile for rows of four rounds: one Lane, whose planes are local variables. Its rounds
// are written out, and each array is touched a cache line or two at a time, between the arithmetic.
//
// Other lengths keep the staged tile, since they do not transpose within registers.
#pragma once

#include "cpu/convert.h"
#include "cpu/lane.h"
#include "cpu/row_vectors.h"
#include "cpu/transpose.h"
#include "math/row_scan.h"

namespace fastexit::cpu {
namespace {

constexpr int kRegisterRounds = 4;

template <class V, int kPlanes>
struct RegisterLane : LaneRows<V> {
  static constexpr int kFixedRounds = kRegisterRounds;
  V cells[kPlanes][kRegisterRounds];

  FASTEXIT_INLINE void prefetch() const {}
  FASTEXIT_INLINE V get(int plane, int i) const { return cells[plane][i]; }
  FASTEXIT_INLINE void set(int plane, int i, const V& value) { cells[plane][i] = value; }
};

// Copies kRows rows between a matrix and a plane of [round][row]. Every scan shares these.
template <int kRows, class Stored>
struct FourRounds {
  static constexpr int kRounds = kRegisterRounds, kStep = kLanes<float>;

  // For the call that is this many rows on. A prefetch ignores an address past the array.
  static FASTEXIT_INLINE void prefetch(const Stored* first, int items_a_row) {
    constexpr int kRowsAhead = 128;
    const uintptr_t row_bytes = items_a_row * sizeof(Stored);
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(first) + kRowsAhead * row_bytes;
    for (uintptr_t byte = 0; byte < kRows * row_bytes; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
    }
  }

  __attribute__((noinline)) static void load(const Matrix& matrix, int64_t row, float* plane) {
    const int64_t row_stride = matrix.row_stride, round_stride = matrix.round_stride;
    const Stored* from = static_cast<const Stored*>(matrix.data) + row * row_stride;
    if (row_stride == kRounds && round_stride == 1) {
      prefetch(from, kRounds);
      for (int k = 0; k < kRows; k += kStep) load_fours(from + k * kRounds, plane + k, kRows);
      return;
    }
    for (int i = 0; i < kRounds; ++i, from += round_stride) {
      prefetch(from, 1);
      widen_run(from, row_stride, plane + i * kRows, kRows);
    }
  }

  // Outputs are dense, one way or the other.
  __attribute__((noinline)) static void store(const Matrix& matrix, int64_t row,
                                              const float* plane) {
    const int64_t round_stride = matrix.round_stride;
    Stored* to = static_cast<Stored*>(matrix.data) + row * matrix.row_stride;
    if (round_stride == 1) {
      prefetch(to, kRounds);
      for (int k = 0; k < kRows; k += kStep) store_fours(plane + k, kRows, to + k * kRounds);
      return;
    }
    for (int i = 0; i < kRounds; ++i, to += round_stride) {
      prefetch(to, 1);
      narrow_run(plane + i * kRows, to, 1, kRows);
    }
  }
};

template <class V, int kPlanes>
struct RegisterTile {
  using Lane = RegisterLane<V, kPlanes>;
  static constexpr int kRows = V::kWidth;
  Lane lane;

  FASTEXIT_INLINE explicit RegisterTile(int64_t first_row) {
    lane.first_row = first_row, lane.rows = kRows, lane.bad = Mask<float>{};
#pragma GCC unroll 32
    for (int k = 0; k < kPlanes * kRegisterRounds; ++k) {
      lane.set(k / kRegisterRounds, k % kRegisterRounds, 0.0f);
    }
  }

  FASTEXIT_INLINE void barrier() const {}

  template <class Body>
  FASTEXIT_INLINE void each_lane(Body body) {
    body(lane);
  }

  template <class AnyMatrix>
  FASTEXIT_INLINE void load(const AnyMatrix matrix, int plane, Chunk chunk) {
    if (matrix.row_stride == 1) {  // Inline, so that a round that is never used is never loaded.
      return with_storage_of<float>(matrix, [&](auto stored) FASTEXIT_INLINE_LAMBDA {
        each_round<decltype(stored)>(matrix, [&](int i, auto* at) FASTEXIT_INLINE_LAMBDA {
          lane.set(plane, i, Whole<V>{0}.load(at));
        });
      });
    }
    alignas(64) float cells[kRegisterRounds * kRows];
    with_storage_of<float>(matrix, [&](auto stored) FASTEXIT_INLINE_LAMBDA {
      FourRounds<kRows, decltype(stored)>::load(matrix, lane.first_row, cells);
    });
    each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
      lane.set(plane, i, V::load(cells + i * kRows));
    });
  }

  template <class AnyMatrix>
  FASTEXIT_INLINE void store(const AnyMatrix matrix, int plane, Chunk chunk) const {
    if (std::is_same_v<AnyMatrix, RealMatrix> && matrix.row_stride == 1) {
      return each_round<float>(
          matrix, [&](int i, float* at) FASTEXIT_INLINE_LAMBDA { lane.get(plane, i).store(at); });
    }
    alignas(64) float cells[kRegisterRounds * kRows];
    each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
      lane.get(plane, i).store(cells + i * kRows);
    });
    with_storage_of<float>(matrix, [&](auto stored) FASTEXIT_INLINE_LAMBDA {
      FourRounds<kRows, decltype(stored)>::store(matrix, lane.first_row, cells);
    });
  }

 private:
  // An array whose rounds come first is a plane as it lies.
  template <class Stored, class Visit>
  FASTEXIT_INLINE void each_round(const Matrix& matrix, Visit visit) const {
    each_step<Lane>(kRegisterRounds, [&](int i) FASTEXIT_INLINE_LAMBDA {
      Stored* const at =
          static_cast<Stored*>(matrix.data) + lane.first_row + i * matrix.round_stride;
      FourRounds<kRows, Stored>::prefetch(at, 1);
      visit(i, at);
    });
  }
};

}  // namespace
}  // namespace fastexit::cpu
