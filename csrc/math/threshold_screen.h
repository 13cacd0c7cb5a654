// Settles most threshold exits with a rough exponential and no division, at half the instructions.
//
// The inverse of the survival is the product of 1 + e^logit. If each e^logit is off by a share of
// at most kExpError, then the product is off by at most kExpError times its own logarithm. A row
// that stays further than that from 1 / limit exits where the exact scan would make it.
#pragma once

#include "math/row_scan.h"

namespace fastexit {

struct ThresholdScreen {
  // Of the polynomial for vectors, and of a GPU's own instruction on the logits that can matter.
  static constexpr float kExpError = 9e-5f, kHardwareExpError = 4e-6f;
  static constexpr float kRoundingPerRound = 8 * FLT_EPSILON;  // Of this scan and the exact one.
  // Logits are cut to this size, where they are as good as infinite for the least limit.
  static constexpr float kLargestLogit = 40, kLeastLimit = 1e-9f;

  // The doubtful products. None is below a `low` of 0.
  struct Doubt {
    float low = 0, high = 0;
  } of_vectors, of_scalars;

  ThresholdScreen() = default;
  ThresholdScreen(float limit, int rounds) {
    if (limit < kLeastLimit) return;
    const auto doubt = [&](float exp_error) {
      const float slack = exp_error * -::logf(limit) + kRoundingPerRound * (rounds + 1);
      return Doubt{(1 - slack) / limit, (1 + slack) / limit};
    };
    of_vectors = doubt(kExpError), of_scalars = doubt(kHardwareExpError);
  }

  FASTEXIT_INLINE bool applies() const { return of_vectors.low > 1; }

  // `read(round)` gives the logits. Returns whether every row is settled. If so, `index` is the
  // first round in [begin, end) that exits, or the later of the two.
  template <class Lane, class V, class Read>
  FASTEXIT_INLINE bool settle(int begin, int end, Read read, V& index) const {
    const auto bounds = std::is_class_v<V> ? of_vectors : of_scalars;
    const auto low = bounds.low, high = bounds.high;
    V product = 1;
    auto goes_on = product < low;
    index = float(begin);
    each_step<Lane>(end - begin, [&](int step) FASTEXIT_INLINE_LAMBDA {
      product =
          select(goes_on, multiply_add(product, rough_exp(read(begin + step)), product), product);
      goes_on = product < low;
      index = select(goes_on, index + 1, index);
    });
    return all(goes_on | (product > high));  // NaN is neither.
  }

  static FASTEXIT_INLINE float rough_exp(float logit) { return hardware_exp(logit); }

  template <class V>
  static FASTEXIT_INLINE V rough_exp(const V& logit) {
    const V x = smaller(V(kLargestLogit), larger(V(-kLargestLogit), logit));
    const V rounded = multiply_add(x, kLog2E, kExponentRounder);
    const V f = multiply_add(x, kLog2E, kExponentRounder - rounded);
    // The minimax cubic for 2^f on [-1/2, 1/2], good to 7.5e-5.
    const V power = multiply_add(multiply_add(f, 0.0551716815f, 0.242611153f), f, 0.693260986f);
    return multiply_add(power, f, 0.999928072f) * normal_power_of_two(rounded);
  }
};

}  // namespace fastexit
