// Arguments of the expected loss and of its backward pass.
#pragma once

#include "api/halt.h"

namespace fastexit {

// A row's loss is the sum over rounds t = 1, 2, ... of
//   mass * (loss + round_cost * t + log_mass_weight * log mass - prior_weight * log prior).
struct Objective {
  Matrix losses;
  double round_cost;
  double log_mass_weight;
  double prior_weight;
  const void* log_prior;  // One value a round, or null.
  const uint8_t* mask;    // One value a row, or null.

  FASTEXIT_FIELDS(losses, round_cost, log_mass_weight, prior_weight, log_prior, mask)
};

// A CUDA tile of a forward scan has at least this many rows.
constexpr int kRowsPerPartialSum = 32;

// Writes either `row_losses`, or `total` and `count`.
struct LossForward {
  static constexpr const char* kName = "loss_forward";
  Gates gates;
  Objective objective;
  const void* log_prior_totals;  // What renormalizes a prior that is cut at each round, or null.
  void* row_losses;
  void* total;
  int64_t* count;
  double* partial_sums;  // For CUDA: two for every kRowsPerPartialSum rows.

  int64_t elements() const { return gates.rows * gates.rounds; }

  template <class Host>
  void prepare(Host& host) {
    if (!total || !host.on_cuda) return;
    host.reserve(partial_sums,
                 2 * sizeof(double) * ceil_div<int64_t>(gates.rows, kRowsPerPartialSum));
  }

  FASTEXIT_FIELDS(gates, objective, log_prior_totals, row_losses, total, count)
};

struct LossBackward {
  static constexpr const char* kName = "loss_backward";
  Gates gates;
  Objective objective;
  Column grad_row_losses;
  Matrix grad_gates;  // The outputs. Either may be absent.
  Matrix grad_losses;

  int64_t elements() const { return gates.rows * gates.rounds; }

  FASTEXIT_FIELDS(gates, objective, grad_row_losses, grad_gates, grad_losses)
};

using LossKernels = KernelList<LossForward, LossBackward>;

}  // namespace fastexit
