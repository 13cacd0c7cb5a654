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

// Attention over a cache that is paged by single tokens. Every row's key and value are stored
// first, so a row may read what another stores. A row then attends to the slots
// table[lines[row], p], for p from first_position(row) to positions[row]. A row that sees nothing
// gives zeros. All but the table is dense, and the floats are of one dtype.
struct CachedAttention {
  static constexpr const char* kName = "cached_attention";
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

// The kernels below are for the CPU, and are called through direct.h alone.

enum class RowFunction : int { kRmsNorm, kRotate, kSwiglu };

// What lies between a layer's matmuls. Everything is dense, and of one dtype.
//   rms_norm: input / sqrt(mean(input^2) + eps) * first, where `first` is [width].
//   rotate:   input * first + (input with its halves swapped) * second. Those two are
//             [rows / heads, width], and the width is even.
//   swiglu:   silu(input) * first, where `first` is as the input.
struct DecodeRows {
  RowFunction function;
  const void* input;  // [rows, width], as the output is.
  const void* first;
  const void* second;
  void* output;
  Dtype dtype;
  int64_t rows;
  int64_t width;
  int64_t heads;
  double eps;

  int64_t elements() const { return rows * width; }
};

// For each row, the token with the largest logit / temperature + Gumbel noise, or -1 if its largest
// logit is not finite. The noise is that of engine/sampling.py, and the arithmetic is float32.
struct DecodeSample {
  const void* logits;   // [rows, width]
  const int64_t* keys;  // [rows, 2]: a factor and an offset.
  int64_t* tokens;      // [rows]
  Dtype dtype;
  int64_t rows;
  int64_t width;
  float temperature;

  int64_t elements() const { return rows * width; }
};

using DecodeKernels = KernelList<DecodeLinear, CachedAttention>;

}  // namespace fastexit
