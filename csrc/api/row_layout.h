// Rows of hidden states or of logits: each is dense, and up to three strided axes lead to it.
#pragma once

#include "api/types.h"

namespace fastexit {

struct RowIndex {
  int64_t outer, middle, inner;
};

// What the arrays of one call have in common.
struct RowShape {
  Dtype dtype;
  int64_t rows;
  int64_t middle, inner;  // The sizes of the last two leading axes.
  int64_t length;

  FASTEXIT_INLINE RowIndex locate(int64_t row) const {
    if (row < inner) return {0, 0, row};  // Evenly spaced rows need no division.
    const int64_t rest = row / inner, outer = rest / middle;
    return {outer, rest - outer * middle, row - rest * inner};
  }

  FASTEXIT_INLINE int item_bytes() const {
    return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
  }

  // Of the arithmetic's type.
  int real_bytes() const { return dtype == Dtype::kFloat64 ? 8 : 4; }

  FASTEXIT_FIELDS(dtype, rows, middle, inner, length)
};

// Strides count bytes. Null data means absent.
struct Rows {
  char* data;
  int64_t outer_stride, middle_stride, inner_stride;

  template <class Stored>
  FASTEXIT_INLINE Stored* at(const RowIndex& row) const {
    return reinterpret_cast<Stored*>(data + row.outer * outer_stride + row.middle * middle_stride +
                                     row.inner * inner_stride);
  }

  FASTEXIT_FIELDS(data, outer_stride, middle_stride, inner_stride)
};

}  // namespace fastexit
