// Arguments of the halting kernel and of its backward pass.
#pragma once

#include "api/types.h"

namespace fastexit {

// A CUDA backward pass keeps a fixed number of checkpoints a row, which sets this limit.
constexpr int kMaxRounds = 65536;

enum class Tail : int { kForce, kRenormalize, kDrop };
constexpr const char* names_of(Tail) { return "force, renormalize, drop"; }

struct Gates {
  Matrix values;
  int64_t rows;
  int rounds;
  bool logits;
  Tail tail;
  int min_rounds;
  int max_rounds;          // At most `rounds`.
  const int64_t* budgets;  // One more limit on each row's rounds, or null.

  FASTEXIT_FIELDS(values, rows, rounds, logits, tail, min_rounds, max_rounds, budgets)
};

// Outputs are dense, and null when they are not wanted. Floats are float64 for float64 gates and
// float32 for the rest.
struct HaltForward {
  static constexpr const char* kName = "halt_forward";
  Gates gates;
  bool log_mass;
  double threshold;
  Column thresholds;  // Replaces `threshold` when present.
  Column draws;
  double act_eps;
  bool rounds_first;  // The layout of the outputs that have a rounds axis.
  void* reach;
  void* mass;
  void* cdf;
  void* expected_rounds;
  int64_t* threshold_index;
  int64_t* sample_index;
  void* act_weights;
  int64_t* act_index;
  void* act_remainder;
  void* ponder_cost;

  int64_t elements() const { return gates.rows * gates.rounds; }

  FASTEXIT_FIELDS(gates, log_mass, threshold, thresholds, draws, act_eps, rounds_first, reach, mass,
                  cdf, expected_rounds, threshold_index, sample_index, act_weights, act_index,
                  act_remainder, ponder_cost)
};

struct HaltBackward {
  static constexpr const char* kName = "halt_backward";
  Gates gates;
  bool log_mass;
  double act_eps;
  Matrix grad_reach;
  Matrix grad_mass;
  Matrix grad_cdf;
  Matrix grad_act_weights;
  Column grad_expected_rounds;
  Column grad_act_remainder;
  Column grad_ponder_cost;
  Matrix grad_gates;  // The output.

  int64_t elements() const { return gates.rows * gates.rounds; }

  FASTEXIT_FIELDS(gates, log_mass, act_eps, grad_reach, grad_mass, grad_cdf, grad_act_weights,
                  grad_expected_rounds, grad_act_remainder, grad_ponder_cost, grad_gates)
};

using HaltKernels = KernelList<HaltForward, HaltBackward>;

}  // namespace fastexit
