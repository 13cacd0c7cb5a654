// The CPU's Tile and Lane for math/row_scan.h. A plane holds each round's rows side by side, so a
// SIMD vector spans rows and the recurrence needs no work across lanes.
#pragma once

#include "cpu/convert.h"
#include "cpu/transpose.h"
#include "cpu/vector_math.h"
#include "math/row_scan.h"

namespace fastexit::cpu {
namespace {

constexpr int kMaxTileVectors = 64;

struct TileShape {
  int rows;  // A whole number of vectors.
  int chunk_rounds;
};

template <class Real>
struct Lane {
  using Value = Vector<Real>;
  static constexpr bool kReportsBadValues = true;
  static constexpr int kWidth = kLanes<Real>;

  Real* cells;
  int plane_size, pitch;
  int slot;
  int64_t first_row;
  int rows;  // The lanes past these are padding.
  Mask<Real> bad;

  FASTEXIT_INLINE Value get(int plane, int i) const {
    return Value::load(cells + int64_t{plane} * plane_size + int64_t{i} * pitch);
  }

  FASTEXIT_INLINE void set(int plane, int i, Value value) const {
    value.store(cells + int64_t{plane} * plane_size + int64_t{i} * pitch);
  }

  FASTEXIT_INLINE void report_bad(Mask<Real> mask) { bad = bad | mask; }

  // Padding repeats the last row, so it cannot be a bad value of its own.
  template <class Read>
  FASTEXIT_INLINE Value gather(Read read) const {
    Real values[kWidth];
    if (rows == kWidth) {
#pragma GCC unroll 1
      for (int k = 0; k < kWidth; ++k) values[k] = read(first_row + k);
    } else {
#pragma GCC unroll 1
      for (int k = 0; k < kWidth; ++k) values[k] = read(first_row + smaller(k, rows - 1));
    }
    return Value::load(values);
  }

  FASTEXIT_INLINE void write(void* column, Value value) const {
    write_pack(static_cast<Real*>(column) + first_row, value.raw);
  }

  FASTEXIT_INLINE void write_index(int64_t* column, Value index) const {
    const auto whole = __builtin_convertvector(index.raw, Pack<int32_t, kWidth>);
#ifdef __AVX512F__
    // The compiler's own widening goes through the stack.
    const auto put = [&](int first, __m256i part) FASTEXIT_INLINE_LAMBDA {
      const __mmask8 mask = ((1u << rows) - 1) >> first;
      _mm512_mask_storeu_epi64(column + first_row + first, mask, _mm512_cvtepi32_epi64(part));
    };
    if constexpr (kWidth == 8) {
      put(0, __m256i(whole));
    } else {
      put(0, _mm512_castsi512_si256(__m512i(whole)));
      put(8, _mm512_extracti64x4_epi64(__m512i(whole), 1));
    }
#else
    write_pack(column + first_row, __builtin_convertvector(whole, Pack<int64_t, kWidth>));
#endif
  }

  template <class T, class P>
  FASTEXIT_INLINE void write_pack(T* to, const P& pack) const {
    if (rows == kWidth) {
      memcpy(to, &pack, sizeof pack);
    } else {
      const P copy = pack;  // Keeps the full case out of memory.
      memcpy(to, &copy, rows * sizeof(T));
    }
  }
};

template <class Real>
class Tile {
 public:
  using Value = Vector<Real>;
  static constexpr int kWidth = kLanes<Real>;

  template <class State>
  struct PerLane {
    union {
      State slots[kMaxTileVectors];
    };
    FASTEXIT_INLINE PerLane() {}  // Leaves the slots unwritten.
    FASTEXIT_INLINE State& operator[](const Lane<Real>& lane) { return slots[lane.slot]; }
  };

  template <class Prefix>
  struct Checkpoints {
    Prefix* saved;
    int vectors;
    explicit Checkpoints(Tile& tile)
        : saved(reinterpret_cast<Prefix*>(tile.checkpoints_)), vectors(tile.shape_.rows / kWidth) {}
    FASTEXIT_INLINE Prefix& at(const Lane<Real>& lane, int chunk) {
      return saved[chunk * vectors + lane.slot];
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

  Tile(TileShape shape, int planes, void* scratch)
      : shape_(shape),
        plane_size_(plane_size(shape)),
        cells_(static_cast<Real*>(scratch)),
        staged_(cells_ + planes * plane_size_),
        checkpoints_(staged_ + plane_size_) {}

  void move_to(int64_t first_row, int64_t all_rows) {
    first_row_ = first_row;
    rows_ = static_cast<int>(smaller<int64_t>(shape_.rows, all_rows - first_row));
  }

  bool saw_bad_value() const { return any(bad_); }
  int chunk_rounds() const { return shape_.chunk_rounds; }
  void barrier() const {}
  bool barrier_all(bool condition) const { return condition; }

  template <class Body>
  FASTEXIT_INLINE void each_lane(Body body) {
    Lane<Real> lane{cells_, plane_size_, shape_.rows, 0, first_row_, 0, bad_};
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
      load_from(origin<decltype(stored)>(matrix, chunk), matrix, cells_ + plane * plane_size_,
                chunk.count);
    });
  }

  __attribute__((noinline)) void store(const Matrix& matrix, int plane, Chunk chunk) {
    with_storage<Real>(matrix.dtype, [&](auto stored) {
      store_to(origin<decltype(stored)>(matrix, chunk), matrix, cells_ + plane * plane_size_,
               chunk.count);
    });
  }

 private:
  template <class Stored>
  Stored* origin(const Matrix& matrix, Chunk chunk) const {
    return static_cast<Stored*>(matrix.data) + first_row_ * matrix.row_stride +
           chunk.first * matrix.round_stride;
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
      for (int row = 0; row < rows; row += kWidth) {
        Value v[4];
        for (int j = 0; j < 4; ++j) v[j] = load_vector(from + 4 * row + j * kWidth);
        unzip(v);
        unzip(v);
        for (int j = 0; j < 4; ++j) v[j].store(plane + j * pitch + row);
      }
    } else {
      if (matrix.row_stride == rounds) {
        widen_run(from, 1, staged, rows * rounds);
      } else {
        for (int row = 0; row < rows; ++row) {
          widen_run(from + row * matrix.row_stride, 1, staged + row * rounds, rounds);
        }
      }
      if (padding) memset(staged + rows * rounds, 0, sizeof(Real) * padding * rounds);
      for (int row = 0; row < rows; row += kWidth) {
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
      for (int row = 0; row < rows; row += kWidth) {
        Value v[4];
        for (int j = 0; j < 4; ++j) v[j] = Value::load(plane + j * pitch + row);
        zip<kWidth>(v);
        zip<kWidth>(v);
        for (int j = 0; j < 4; ++j) store_vector(to + 4 * row + j * kWidth, v[j]);
      }
    } else {
      for (int row = 0; row < rows; row += kWidth) {
        rounds_to_rows(plane + row, pitch, staged + row * rounds, rounds);
      }
      if (matrix.row_stride == rounds) return narrow_run(staged, to, 1, rows * rounds);
      for (int row = 0; row < rows; ++row) {
        narrow_run(staged + row * rounds, to + row * matrix.row_stride, 1, rounds);
      }
    }
  }

  TileShape shape_;
  int plane_size_;
  Real *cells_, *staged_, *checkpoints_;
  int64_t first_row_ = 0;
  int rows_ = 0;
  Mask<Real> bad_{};
};

}  // namespace
}  // namespace fastexit::cpu
