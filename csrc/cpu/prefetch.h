// Overlaps memory traffic with arithmetic.
//
// A tile is loaded, scanned and stored in turn, so memory would idle during the scan. Instead, each
// load and store lists the addresses that its next call will touch, and the scan prefetches a few
// of them in every round.
#pragma once

#include "math/scalar.h"

namespace fastexit::cpu {
namespace {

class PrefetchQueue {
 public:
  static constexpr int kSpanBytes = 256;

  // What one pass takes from the queue. It is small enough to stay in registers.
  struct Cursor {
    const uintptr_t *next, *end;
    int spans_per_step;

    FASTEXIT_INLINE void step() {
      for (int k = 0; k < spans_per_step && next != end; ++k, ++next) {
        for (int line = 0; line < kSpanBytes; line += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(*next + line), 0, 2);
        }
      }
    }
  };

  // Addresses are integers because the last tile's lie past the array, which a prefetch ignores.
  FASTEXIT_INLINE void add(uintptr_t first, int runs, int64_t run_stride, int run_bytes) {
    int size = size_;
    for (int run = 0; run < runs; ++run, first += run_stride) {
      for (int byte = 0; byte < run_bytes && size < kCapacity; byte += kSpanBytes) {
        spans_[size++] = first + byte;
      }
    }
    size_ = size;
  }

  FASTEXIT_INLINE Cursor take(int steps) {
    const int size = size_;
    size_ = 0;
    return {spans_, spans_ + size, ceil_div(size, steps)};
  }

 private:
  static constexpr int kCapacity = 1024;
  uintptr_t spans_[kCapacity];
  int size_ = 0;
};

}  // namespace
}  // namespace fastexit::cpu
