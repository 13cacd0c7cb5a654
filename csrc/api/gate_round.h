// Arguments of the kernels that decide one round of a stopping policy.
#pragma once

#include "api/types.h"

namespace fastexit {

// What each keeps of a row: {survival}, {survival, cdf, draw} and {remainder, stop chance}.
enum class ExitRule : int { kThreshold, kSample, kAct };
constexpr const char* names_of(ExitRule) { return "threshold, sample, act"; }

// Memory is dense and rows-first. It is made before the gates' type is known, so it is float64,
// which holds the values of float32 arithmetic exactly too.
struct GateRound {
  static constexpr const char* kName = "gate_round";
  ExitRule rule;
  double setting;  // The threshold, or ACT's eps.
  const void* gates;
  Dtype dtype;
  int64_t gate_stride;
  int64_t rows;
  bool logits;
  int min_rounds;
  int64_t round_index;
  const int64_t* round_indices;  // Replaces `round_index` when present.
  const double* memory;
  double* next_memory;
  bool* stop;

  int64_t elements() const { return rows; }

  FASTEXIT_FIELDS(rule, setting, gates, dtype, gate_stride, rows, logits, min_rounds, round_index,
                  round_indices, memory, next_memory, stop)
};

using GateRoundKernels = KernelList<GateRound>;

}  // namespace fastexit
