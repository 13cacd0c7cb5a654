// The CPU's Tile for any job of math/row_scan.h. A plane holds each round's rows side by side, so
// a SIMD vector spans rows and the recurrence needs no work across lanes.
#pragma once

#include "cpu/convert.h"
#include "cpu/lane.h"
#include "cpu/prefetch.h"
#include "cpu/transpose.h"
#include "math/row_scan.h"

namespace fastexit::cpu {
namespace {

constexpr int kMaxTileLanes = 32;

struct TileShape {
  int rows;  // A whole number of Lanes.
  int chunk_rounds;
};

template <class V>
struct StagedLane : LaneRows<V> {
  static constexpr int kFixedRounds = 0;
  RealOf<V>* cells;
  int plane_size, pitch;
  int slot;
  PrefetchQueue::Cursor upcoming;

  FASTEXIT_INLINE void prefetch() { upcoming.step(); }

  FASTEXIT_INLINE V get(int plane, int i) const {
    return V::load(cells + int64_t{plane} * plane_size + int64_t{i} * pitch);
  }

  FASTEXIT_INLINE void set(int plane, int i, const V& value) const {
    value.store(cells + int64_t{plane} * plane_size + int64_t{i} * pitch);
  }
};

template <class Lane>
class StagedTile {
 public:
  using Value = typename Lane::Value;
  using Real = RealOf<Value>;
  static constexpr int kWidth = Value::kWidth, kStep = kLanes<Real>;

  template <class State>
  struct PerLane {
    union {
      State slots[kMaxTileLanes];
    };
    FASTEXIT_INLINE PerLane() {}  // Leaves the slots unwritten.
    FASTEXIT_INLINE State& operator[](const Lane& lane) { return slots[lane.slot]; }
  };

  template <class Prefix>
  struct Checkpoints {
    Prefix* saved;
    int lanes;
    explicit Checkpoints(StagedTile& tile)
        : saved(reinterpret_cast<Prefix*>(tile.checkpoints_)), lanes(tile.shape_.rows / kWidth) {}
    FASTEXIT_INLINE Prefix& at(const Lane& lane, int chunk) {
      return saved[chunk * lanes + lane.slot];
    }
  };

  // A vector more than the rounds need, so that planes do not share cache sets.
  static int plane_size(TileShape shape) {
    return ceil_div(shape.chunk_rounds, 4) * 4 * shape.rows + kWidth;
  }

  // Without the checkpoints, which come last. One more plane stages transposes.
  static size_t scratch_bytes(TileShape shape, int planes) {
    return sizeof(Real) * plane_size(shape) * (planes + 1);
  }

  StagedTile(TileShape shape, int rounds, int planes, bool reverse, void* scratch)
      : shape_(shape),
        rounds_(rounds),
        steps_(shape.rows / kWidth * larger(shape.chunk_rounds - 1, 1) * (reverse ? 2 : 1)),
        plane_size_(plane_size(shape)),
        cells_(static_cast<Real*>(scratch)),
        staged_(cells_ + planes * plane_size_),
        checkpoints_(staged_ + plane_size_) {}

  void move_to(int64_t first_row, int64_t all_rows) {
    first_row_ = first_row;
    backwards_ = false;
    rows_ = static_cast<int>(smaller<int64_t>(shape_.rows, all_rows - first_row));
  }

  void turn_back() { backwards_ = true; }
  bool saw_bad_value() const { return any(bad_); }
  int chunk_rounds() const { return shape_.chunk_rounds; }
  void barrier() const {}
  bool barrier_all(bool condition) const { return condition; }

  template <class Body>
  FASTEXIT_INLINE void each_lane(Body body) {
    Lane lane{{first_row_, 0, bad_}, cells_, plane_size_, shape_.rows, 0, upcoming_.take(steps_)};
    for (int left = rows_; left > 0; left -= kWidth) {
      lane.rows = smaller(left, kWidth);
      body(lane);
      lane.cells += kWidth;
      lane.first_row += kWidth;
      ++lane.slot;
    }
    bad_ = lane.bad;
  }

  __attribute__((noinline)) void load(const Matrix& matrix, int plane, Chunk chunk) {
    with_storage<Real>(matrix.dtype, [&](auto stored) {
      expect_next<decltype(stored)>(matrix, chunk);
      load_from(origin<decltype(stored)>(matrix, chunk), matrix, cells_ + plane * plane_size_,
                chunk.count);
    });
  }

  __attribute__((noinline)) void store(const Matrix& matrix, int plane, Chunk chunk) {
    with_storage<Real>(matrix.dtype, [&](auto stored) {
      expect_next<decltype(stored)>(matrix, chunk);
      store_to(origin<decltype(stored)>(matrix, chunk), matrix, cells_ + plane * plane_size_,
               chunk.count);
    });
  }

  // The sums over rows of the first round of planes 0 and 1.
  void store_sums(double* sums) const {
    for (int plane = 0; plane < 2; ++plane) {
      const Real* const values = cells_ + plane * plane_size_;
      const int whole = rows_ / kStep * kStep;
      Vector<Real> lanes = Real(0);
      for (int row = 0; row < whole; row += kStep) lanes = lanes + load_vector(values + row);
      double sum = 0;
      for (int k = 0; k < kStep; ++k) sum += lanes.raw[k];
      for (int row = whole; row < rows_; ++row) sum += values[row];
      sums[plane] = sum;
    }
  }

 private:
  template <class Stored>
  Stored* origin(const Matrix& matrix, Chunk chunk) const {
    return static_cast<Stored*>(matrix.data) + first_row_ * matrix.row_stride +
           chunk.first * matrix.round_stride;
  }

  // Queues the chunk after this one, or else the start of the next tile.
  template <class Stored>
  FASTEXIT_INLINE void expect_next(const Matrix& matrix, Chunk chunk) {
    constexpr int kSize = sizeof(Stored);
    const int64_t row_bytes = matrix.row_stride * kSize, round_bytes = matrix.round_stride * kSize;
    int first = chunk.first + (backwards_ ? -shape_.chunk_rounds : shape_.chunk_rounds);
    int64_t row = first_row_;
    if (first < 0 || first >= rounds_) {
      first = 0;
      row += shape_.rows;
    }
    const int rounds = smaller(shape_.chunk_rounds, rounds_ - first);
    const uintptr_t start =
        reinterpret_cast<uintptr_t>(matrix.data) + row * row_bytes + first * round_bytes;
    if (matrix.row_stride == 1) {
      upcoming_.add(start, rounds, round_bytes, rows_ * kSize);
    } else if (matrix.round_stride == 1 && matrix.row_stride == rounds) {
      upcoming_.add(start, 1, 0, rows_ * rounds * kSize);
    } else if (matrix.round_stride == 1) {
      upcoming_.add(start, rows_, row_bytes, rounds * kSize);
    }
  }

  static bool runs_along_rounds(const Matrix& matrix, int rounds) {
    return matrix.round_stride == 1 && matrix.row_stride != 1 && rounds > 1;
  }

  // Dense rows of four rounds, the commonest job, are shuffled in registers with no staging.
  bool is_dense_four(const Matrix& matrix, int rounds) const {
    return rounds == 4 && matrix.row_stride == 4 && rows_ % kWidth == 0;
  }

  template <class Stored>
  FASTEXIT_INLINE void load_from(const Stored* from, const Matrix matrix, Real* plane, int rounds) {
    const int rows = rows_, pitch = shape_.rows, padding = ceil_div(rows, kWidth) * kWidth - rows;
    Real* const staged = staged_;
    if (!runs_along_rounds(matrix, rounds)) {
      for (int i = 0; i < rounds; ++i) {
        if (padding) Value(0).store(plane + i * pitch + rows + padding - kWidth);
        widen_run(from + i * matrix.round_stride, matrix.row_stride, plane + i * pitch, rows);
      }
    } else if (is_dense_four(matrix, rounds)) {
      for (int row = 0; row < rows; row += kStep) load_fours(from + 4 * row, plane + row, pitch);
    } else {
      if (matrix.row_stride == rounds) {
        widen_run(from, 1, staged, rows * rounds);
      } else {
        for (int row = 0; row < rows; ++row) {
          widen_run(from + row * matrix.row_stride, 1, staged + row * rounds, rounds);
        }
      }
      if (padding) memset(staged + rows * rounds, 0, sizeof(Real) * padding * rounds);
      for (int row = 0; row < rows + padding; row += kStep) {
        rows_to_rounds(staged + row * rounds, rounds, plane + row, pitch);
      }
    }
  }

  template <class Stored>
  FASTEXIT_INLINE void store_to(Stored* to, const Matrix matrix, const Real* plane, int rounds) {
    const int rows = rows_, pitch = shape_.rows;
    Real* const staged = staged_;
    if (!runs_along_rounds(matrix, rounds)) {
      for (int i = 0; i < rounds; ++i) {
        narrow_run(plane + i * pitch, to + i * matrix.round_stride, matrix.row_stride, rows);
      }
    } else if (is_dense_four(matrix, rounds)) {
      for (int row = 0; row < rows; row += kStep) store_fours(plane + row, pitch, to + 4 * row);
    } else {
      for (int row = 0; row < rows; row += kStep) {
        rounds_to_rows(plane + row, pitch, staged + row * rounds, rounds);
      }
      if (matrix.row_stride == rounds) return narrow_run(staged, to, 1, rows * rounds);
      for (int row = 0; row < rows; ++row) {
        narrow_run(staged + row * rounds, to + row * matrix.row_stride, 1, rounds);
      }
    }
  }

  TileShape shape_;
  int rounds_;
  bool backwards_ = false;
  int steps_;  // About how many times a pass reads a gate.
  int plane_size_;
  Real *cells_, *staged_, *checkpoints_;
  int64_t first_row_ = 0;
  int rows_ = 0;
  Mask<Real> bad_{};
  PrefetchQueue upcoming_;
};

}  // namespace
}  // namespace fastexit::cpu
