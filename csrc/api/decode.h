// Arguments of the kernels that a decoding pass runs.
#pragma once

#include "api/types.h"

namespace fastexit {

// output = input @ weight.T * scales + bias. Everything is dense. With scales the weight is int8;
// otherwise it has the dtype of the input, the bias and the output.
struct DecodeLinear {
  static constexpr const char* kName = "decode_linear";
  static constexpr bool kIsCpuOnly = true;
  const void* input;    // [rows, width]
  const void* weight;   // [features, width]
  const float* scales;  // [features], or null.
  const void* bias;     // [features], or null.
  void* output;         // [rows, features]
  Dtype dtype;
  int64_t rows;
  int64_t width;
  int64_t features;

  int64_t elements() const { return rows * width * features; }

  FASTEXIT_FIELDS(input, weight, scales, bias, output, dtype, rows, width, features)
};

// Stores one token's key and value for each row, then attends to one plane of the cache in place.
// No row may read what another writes. Everything is dense, and the floats are of one dtype.
struct DecodeAttention {
  static constexpr const char* kName = "decode_attention";
  static constexpr bool kIsCpuOnly = true;
  const void* query;       // [rows, heads, group, head_dim], as the output is.
  const void* key;         // [rows, heads, head_dim]
  const void* value;       // As `key`.
  void* keys;              // [plane_count, heads, capacity, head_dim]
  void* values;            // As `keys`.
  const int64_t* targets;  // [rows, copies, heads]: places in the cache, in units of head_dim.
  const int64_t* planes;   // [rows]
  const void* mask;        // [rows, length], added to the scores. Under -inf, nothing is read.
  void* output;
  Dtype dtype;
  int64_t rows;
  int64_t heads;
  int64_t group;
  int64_t head_dim;
  int64_t plane_count;
  int64_t capacity;
  int64_t copies;
  int64_t length;

  int64_t elements() const { return rows * heads * group * head_dim * length; }

  FASTEXIT_FIELDS(query, key, value, keys, values, targets, planes, mask, output, dtype, rows,
                  heads, group, head_dim, plane_count, capacity, copies, length)
};

// Attention over a cache that is paged by single tokens. Every row's key and value are stored
// first, so a row may read what another stores. A row then attends to the slots
// table[lines[row], p], for p from first_position(row) to positions[row]. A row that sees nothing
// gives zeros. All but the table is dense, and the floats are of one dtype.
struct CachedAttention {
  static constexpr const char* kName = "cached_attention";
  static constexpr bool kIsCpuOnly = true;
  const void* query;         // [rows, kv_heads, group, dim]
  const void* key;           // [rows, kv_heads, dim]
  const void* value;         // [rows, kv_heads, value_dim]
  void* keys;                // [slot_count, kv_heads, dim]
  void* values;              // [slot_count, kv_heads, value_dim]
  const int64_t* slots;      // [rows]. A negative one stores nothing.
  const int32_t* table;      // [line_count, capacity]. A negative entry is hidden.
  const int64_t* lines;      // [rows]
  const int64_t* positions;  // [rows]. A negative one sees nothing.
  void* output;              // [rows, kv_heads, group, value_dim]
  Dtype dtype;
  int64_t rows;
  int64_t kv_heads;
  int64_t group;
  int64_t dim;
  int64_t value_dim;
  int64_t slot_count;
  int64_t line_count;
  int64_t capacity;
  int64_t line_stride;
  double scale;
  int64_t window;  // 0 for none.

  FASTEXIT_INLINE int64_t first_position(int64_t row) const {
    return window && positions[row] >= window ? positions[row] - window + 1 : 0;
  }

  int64_t elements() const { return rows * kv_heads * group * dim * capacity; }

  FASTEXIT_FIELDS(query, key, value, keys, values, slots, table, lines, positions, output, dtype,
                  rows, kv_heads, group, dim, value_dim, slot_count, line_count, capacity,
                  line_stride, scale, window)
};

using DecodeKernels = KernelList<DecodeLinear, DecodeAttention, CachedAttention>;

}  // namespace fastexit
