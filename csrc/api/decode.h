// Arguments of the kernels that a decoding pass runs on the CPU. On CUDA, torch's own serve.
#pragma once

#include "api/types.h"

namespace fastexit {

// output = input @ weight.T, with one read of the weight. All three are dense, and of one dtype.
struct DecodeLinear {
  static constexpr const char* kName = "decode_linear";
  static constexpr bool kIsCpuOnly = true;
  const void* input;   // [rows, width]
  const void* weight;  // [features, width]
  void* output;        // [rows, features]
  Dtype dtype;
  int64_t rows;
  int64_t width;
  int64_t features;

  int64_t elements() const { return width * features; }

  FASTEXIT_FIELDS(input, weight, output, dtype, rows, width, features)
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

using DecodeKernels = KernelList<DecodeLinear, DecodeAttention>;

}  // namespace fastexit
