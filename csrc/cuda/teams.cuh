// Shares dense rows among teams: neighbouring lanes of one warp, a power of two of them.
//
// A short row gets a small team, and a long one is cut into parts that get a warp each. Teams never
// meet, so these kernels need no shared memory and no barrier.
#pragma once

#include "api/row_layout.h"
#include "cuda/launch.cuh"

namespace fastexit::cuda {

constexpr int kTeamBlockThreads = 128;

struct Member {
  int64_t row;
  int part;
  int lane, lanes;
  // Threads past the last team repeat its work, so that whole warps shuffle. They must not write.
  bool active;

  __device__ __forceinline__ bool leads() const { return active && lane == 0; }

  // Gives each lane the team's values, combined in an order that depends only on the team's size.
  template <class T, class Combine>
  __device__ __forceinline__ void reduce(T& value, Combine combine) const {
    struct Words {
      unsigned items[sizeof(T) / sizeof(unsigned)];
    };
#pragma unroll 1
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      Words words = bit_cast<Words>(value);
#pragma unroll
      for (unsigned& word : words.items) word = __shfl_xor_sync(0xffffffff, word, distance);
      T other;
      memcpy(static_cast<void*>(&other), &words, sizeof other);
      combine(value, other);
    }
  }

  template <class Real>
  __device__ __forceinline__ Real sum(Real value) const {
    reduce(value, [](Real& total, Real other) { total += other; });
    return value;
  }
};

struct Teams {
  int64_t rows;
  int parts;
  int lane_bits;

  // The smallest teams that have `lanes_wanted` lanes, up to a warp.
  static Teams plan(int64_t rows, int parts, int64_t lanes_wanted) {
    int bits = 0;
    while ((1 << bits) < smaller<int64_t>(lanes_wanted, kWarpSize)) ++bits;
    return {rows, parts, bits};
  }

  __device__ __forceinline__ Member member() const {
    const int64_t thread = int64_t{blockIdx.x} * kTeamBlockThreads + threadIdx.x;
    const int64_t wanted = thread >> lane_bits, team = smaller(wanted, rows * parts - 1);
    const int64_t row = parts == 1 ? team : team / parts;
    const int lanes = 1 << lane_bits;
    return {row, static_cast<int>(team - row * parts), static_cast<int>(thread & (lanes - 1)),
            lanes, team == wanted};
  }

  // The kernel takes these teams, and then `args`.
  template <class Kernel, class... Args>
  Error run(Kernel kernel, void* stream, const Args&... args) const {
    const int64_t blocks = ceil_div<int64_t>(rows * parts << lane_bits, kTeamBlockThreads);
    return launch(kernel, blocks, kTeamBlockThreads, 0, stream, *this, args...);
  }
};

}  // namespace fastexit::cuda
