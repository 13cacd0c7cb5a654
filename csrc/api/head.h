// Arguments of the kernel that runs between the output head's matrix products.
#pragma once

#include "api/types.h"

namespace fastexit {

// The cross-entropy of each row of logits. Weights and losses are dense: float64 for float64
// logits, and float32 for the rest.
struct CrossEntropy {
  static constexpr const char* kName = "cross_entropy";
  void* logits;
  Dtype dtype;
  int64_t rows;
  int64_t vocabulary;
  int64_t row_stride;      // In elements.
  const int64_t* targets;  // One outside the vocabulary gives NaN.
  const void* weights;     // If not null, each row becomes the gradient of weight * loss.
  void* losses;

  int64_t elements() const { return rows * vocabulary; }

  FASTEXIT_FIELDS(logits, dtype, rows, vocabulary, row_stride, targets, weights, losses)
};

using HeadKernels = KernelList<CrossEntropy>;

}  // namespace fastexit
