// Arguments of the kernels that combine hidden states.
#pragma once

#include "api/row_layout.h"

namespace fastexit {

// The longest list that travels in a CUDA kernel's parameters.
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

  template <class Host>
  void prepare(Host& host, int rounds) {
    if (host.on_cuda && list && rounds > kShortList)
      host.reserve(device_list, rounds * sizeof(Rows));
  }

  FASTEXIT_FIELDS(stacked, round_stride, list)
};

// Weights, and their gradient, are float64 for float64 states and float32 for the rest.
struct Mix {
  RowShape shape;
  int rounds;
  Matrix weights;
  bool interpolate;

  FASTEXIT_FIELDS(shape, rounds, weights, interpolate)
};

struct MixForward {
  static constexpr const char* kName = "mix_forward";
  Mix mix;
  States states;
  void* mixed;  // Dense.

  int64_t elements() const { return mix.shape.rows * mix.shape.length * mix.rounds; }

  template <class Host>
  void prepare(Host& host) {
    states.prepare(host, mix.rounds);
  }

  FASTEXIT_FIELDS(mix, states, mixed)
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

  template <class Host>
  void prepare(Host& host) {
    states.prepare(host, mix.rounds);
    grad_states.prepare(host, mix.rounds);
    if (!grad_weights.data) return;
    const RowShape& shape = mix.shape;
    const int64_t parts = ceil_div<int64_t>(shape.length * shape.item_bytes(), kStatePartBytes);
    host.reserve(partial_dots, shape.rows * parts * mix.rounds * shape.real_bytes());
  }

  FASTEXIT_FIELDS(mix, states, grad_mixed, grad_states, grad_weights)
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

  template <class Host>
  void prepare(Host& host) {
    states.prepare(host, rounds);
  }

  FASTEXIT_FIELDS(shape, rounds, index, states, selected, backward)
};

using StateKernels = KernelList<MixForward, MixBackward, SelectStates>;

}  // namespace fastexit
