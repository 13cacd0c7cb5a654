// Arguments of the kernels that compute label-free signals.
#pragma once

#include "api/rows.h"

namespace fastexit {

// The room that one part of a row gets for its sums, in floats of the results' type.
// ops/signal_ops.py has it too.
constexpr int kPartialFloats = 10;

// A round's rows and the previous round's.
struct RowPairs {
  RowShape shape;
  Rows current;
  Rows previous;
  int parts;       // How many CUDA warps share a row.
  void* partials;  // Room for their sums, when they are more than one.

  template <class Visit>
  void fields(Visit visit) {
    visit(shape, current, previous, parts, partials);
  }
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

  template <class Visit>
  void fields(Visit visit) {
    visit(rows, answer, confidence, margin, entropy, kl);
  }
};

struct StateChange {
  static constexpr const char* kName = "state_change";
  RowPairs rows;
  void* distance;
  void* relative_change;
  void* cosine;

  int64_t elements() const { return rows.shape.rows * rows.shape.length; }

  template <class Visit>
  void fields(Visit visit) {
    visit(rows, distance, relative_change, cosine);
  }
};

using SignalKernels = KernelList<ReadoutSignals, StateChange>;

}  // namespace fastexit
