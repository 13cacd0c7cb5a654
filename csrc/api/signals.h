// Arguments of the kernels that compute label-free signals.
#pragma once

#include <algorithm>

#include "api/row_layout.h"

namespace fastexit {

// The room that one part of a row gets for its sums, in floats of the results' type.
constexpr int kPartialFloats = 10;

// A round's rows and the previous round's.
struct RowPairs {
  RowShape shape;
  Rows current;
  Rows previous;
  int parts;       // How many CUDA warps share a row.
  void* partials;  // Room for their sums, when they are more than one.

  template <class Host>
  void prepare(Host& host) {
    // Rows are split until there are about this many warps: two waves on a large card.
    constexpr int64_t kEnoughWarps = 16384, kMaxParts = 256;
    // A split costs a second launch, which shorter rows do not earn back.
    constexpr int64_t kLongestWholeRow = 4096, kShortestPart = 1024;
    parts = 1;
    if (!host.on_cuda || shape.length <= kLongestWholeRow || 2 * shape.rows > kEnoughWarps) return;
    parts = std::min({kEnoughWarps / shape.rows, shape.length / kShortestPart, kMaxParts});
    host.reserve(partials, shape.rows * parts * kPartialFloats * shape.real_bytes());
  }

  FASTEXIT_FIELDS(shape, current, previous)
};

// Outputs are dense. Floats are float64 for float64 rows and float32 for the rest.
struct ReadoutSignals {
  static constexpr const char* kName = "readout_signals";
  RowPairs rows;
  int64_t* answer;
  void* confidence;
  void* margin;
  void* entropy;
  void* kl;  // Null without previous rows.

  int64_t elements() const { return rows.shape.rows * rows.shape.length; }

  template <class Host>
  void prepare(Host& host) {
    rows.prepare(host);
  }

  FASTEXIT_FIELDS(rows, answer, confidence, margin, entropy, kl)
};

struct StateChange {
  static constexpr const char* kName = "state_change";
  RowPairs rows;
  void* distance;
  void* relative_change;
  void* cosine;

  int64_t elements() const { return rows.shape.rows * rows.shape.length; }

  template <class Host>
  void prepare(Host& host) {
    rows.prepare(host);
  }

  FASTEXIT_FIELDS(rows, distance, relative_change, cosine)
};

using SignalKernels = KernelList<ReadoutSignals, StateChange>;

}  // namespace fastexit
