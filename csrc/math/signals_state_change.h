// Sums over a part of two states, which merge and give how far apart the states are.
#pragma once

#include "api/signals.h"
#include "math/storage.h"

namespace fastexit {

FASTEXIT_INLINE float square_root(float x) { return ::sqrtf(x); }
FASTEXIT_INLINE double square_root(double x) { return ::sqrt(x); }

template <class V>
struct ChangeSums {
  // The distance has its own sum: from the other three, it would cancel for nearly equal states.
  V difference_squares{}, squares{}, previous_squares{}, products{};

  FASTEXIT_INLINE void add(const V& now, const V& before) {
    const V difference = now - before;
    difference_squares = multiply_add(difference, difference, difference_squares);
    squares = multiply_add(now, now, squares);
    previous_squares = multiply_add(before, before, previous_squares);
    products = multiply_add(now, before, products);
  }

  FASTEXIT_INLINE void merge(const ChangeSums& other) {
    difference_squares = difference_squares + other.difference_squares;
    squares = squares + other.squares;
    previous_squares = previous_squares + other.previous_squares;
    products = products + other.products;
  }

  FASTEXIT_INLINE V cosine(V norm, V previous_norm) const {
    const V norms = norm * previous_norm, growth = norm - previous_norm;
    if (!(norms <= Limits<V>::kMax)) return Limits<V>::kNan;
    if (norms == 0) return 0;
    // By the law of cosines, the error near 1 shrinks with the distance.
    const V result = difference_squares < norms
                         ? 1 - (difference_squares - growth * growth) / norms / 2
                         : products / norms;
    return larger(V(-1), smaller(V(1), result));
  }

  template <class Out>
  FASTEXIT_INLINE void write(const StateChange& args, int64_t row) const {
    const V distance = square_root(difference_squares), norm = square_root(squares);
    static_cast<Out*>(args.distance)[row] = distance;
    // A norm that overflowed must not pass for a state that has settled.
    static_cast<Out*>(args.relative_change)[row] = distance == 0             ? 0
                                                   : norm <= Limits<V>::kMax ? distance / norm
                                                                             : Limits<V>::kNan;
    static_cast<Out*>(args.cosine)[row] = cosine(norm, square_root(previous_squares));
  }
};

}  // namespace fastexit
