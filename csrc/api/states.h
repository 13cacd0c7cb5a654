// Arguments of the kernels that combine hidden states.
#pragma once

#include "api/rows.h"

namespace fastexit {

// The longest list that travels in a CUDA kernel's parameters. ops/state_kernels.py has both too.
constexpr int kShortList = 32;
// How much of a row one CUDA warp takes.
constexpr int kStatePartBytes = 2048;

// Every round's rows, from one stacked tensor or from a list.
struct States {
  Rows stacked;
  int64_t round_stride;  // In bytes.
  const Rows* list;      // In host memory. Null for a stacked tensor.
  Rows* device_list;     // Room for a copy of a list that is longer than kShortList.

  FASTEXIT_INLINE bool present() const { return stacked.data || list; }

  template <class Stored>
  FASTEXIT_INLINE Stored* at(int round, const RowIndex& row) const {
    if (list) return list[round].at<Stored>(row);
    return reinterpret_cast<Stored*>(stacked.at<char>(row) + round * round_stride);
  }

  template <class Visit>
  void fields(Visit visit) {
    visit(stacked, round_stride, list, device_list);
  }
};

// Weights, and their gradient, are float64 for float64 states and float32 for the rest.
struct Mix {
  RowShape shape;
  int rounds;
  Matrix weights;
  bool interpolate;

  template <class Visit>
  void fields(Visit visit) {
    visit(shape, rounds, weights, interpolate);
  }
};

struct MixForward {
  static constexpr const char* kName = "mix_forward";
  Mix mix;
  States states;
  void* mixed;  // Dense.

  int64_t elements() const { return mix.shape.rows * mix.shape.length * mix.rounds; }

  template <class Visit>
  void fields(Visit visit) {
    visit(mix, states, mixed);
  }
};

// Either gradient may be absent.
struct MixBackward {
  static constexpr const char* kName = "mix_backward";
  Mix mix;
  States states;
  Rows grad_mixed;
  States grad_states;
  Matrix grad_weights;
  void* partial_dots;  // With `grad_weights`: room for a weight a round and kStatePartBytes.

  int64_t elements() const { return mix.shape.rows * mix.shape.length * mix.rounds; }

  template <class Visit>
  void fields(Visit visit) {
    visit(mix, states, grad_mixed, grad_states, grad_weights, partial_dots);
  }
};

// Copies each row's chosen round to `selected`. The backward pass copies the other way, and zeroes
// the other rounds.
struct SelectStates {
  static constexpr const char* kName = "select_states";
  RowShape shape;
  int rounds;
  const int64_t* index;
  States states;
  Rows selected;
  bool backward;

  int64_t elements() const { return shape.rows * shape.length * (backward ? rounds : 1); }

  template <class Visit>
  void fields(Visit visit) {
    visit(shape, rounds, index, states, selected, backward);
  }
};

using StateKernels = KernelList<MixForward, MixBackward, SelectStates>;

}  // namespace fastexit
