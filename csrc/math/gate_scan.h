// What the scans over gates share: reading gates and per-row arguments, and renormalizing.
#pragma once

#include <type_traits>

#include "api/halt.h"
#include "math/gate.h"
#include "math/row_scan.h"

namespace fastexit {

// Rescales a row's masses to sum to 1. Logits so low that every mass underflows still have ratios,
// so stop chances are divided by exp(shift) before they are formed.
template <class V, bool kLogits>
struct Normalizer {
  V shift;
  V total;  // Of the shifted masses.
  V reach;  // Only used while summing.

  FASTEXIT_INLINE V weight(V gate, Chances<V> chances) const {
    if constexpr (kLogits) {
      return select(gate < 0, exp_nonpositive(gate - shift) * chances.stay, chances.stop);
    } else {
      return chances.stop;
    }
  }

  FASTEXIT_INLINE V log_weight(V log_stop) const {
    return (log_stop - shift) - log_nonnegative(total);
  }
};

template <class RealType, bool kLogits>
struct GateScan {
  using Real = RealType;
  static constexpr int kGatePlane = 0;
  static constexpr Real kCertainStop = Gate<Real, kLogits>::kAlways;
  static constexpr int kNormalizerSweeps = kLogits ? 2 : 1;
  static constexpr bool kReverse = false, kMayEndEarly = false, kSums = false, kSeldomUsed = false;
  static constexpr bool kHasManyValues = false;
  static constexpr int kLightForm = 0;

  Gates gates;
  int planes = 1;

  explicit GateScan(const Gates& gates) : gates(gates) {}

  int add_plane(bool wanted) { return wanted ? planes++ : -1; }

  FASTEXIT_INLINE int rounds() const { return gates.rounds; }

  // Every row may exit at any round, and must at the last.
  bool has_plain_window() const {
    return !gates.budgets && gates.min_rounds == 1 && gates.max_rounds == gates.rounds &&
           gates.tail == Tail::kForce;
  }

  int form() const { return 0; }

  FASTEXIT_INLINE void fix_plain_window(int rounds) {
    gates.rounds = gates.max_rounds = rounds;
    gates.min_rounds = 1;
    gates.budgets = nullptr;
    gates.tail = Tail::kForce;
  }

  // Such a round needs no sigmoid, which saves a quarter of them at four rounds.
  FASTEXIT_INLINE bool ends_every_row(int round) const {
    return gates.tail == Tail::kForce && round >= gates.max_rounds - 1;
  }

  template <class V>
  FASTEXIT_INLINE Chances<V> chances_at(int round, V gate) const {
    if (kLogits && ends_every_row(round)) return {V(1), V(0)};
    return Gate<V, kLogits>::chances(gate);
  }

  // `transform` sees a value at its own precision, before it is rounded to Real.
  template <class Lane, class Transform>
  static FASTEXIT_INLINE auto read(const Lane& lane, const Column& column, Transform transform) {
    const auto from = [&](auto* data) FASTEXIT_INLINE_LAMBDA {
      if (column.stride == 1) {
        return lane.gather([=](int64_t row) { return Real(transform(data[row])); });
      }
      if (column.stride == 0) return typename Lane::Value(Real(transform(*data)));
      const int64_t stride = column.stride;
      return lane.gather([=](int64_t row) { return Real(transform(data[row * stride])); });
    };
    return column.dtype == Dtype::kFloat64 ? from(static_cast<const double*>(column.data))
                                           : from(static_cast<const float*>(column.data));
  }

  template <class Lane, class V = typename Lane::Value>
  static FASTEXIT_INLINE V read_or_zero(const Lane& lane, const Column& column) {
    return column.data ? read(lane, column, [](auto value) { return value; }) : V(0);
  }

  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE Window<V> read_window(Lane& lane) const {
    V last = Real(gates.max_rounds - 1);
    if (const int64_t* budgets = gates.budgets) {
      const V budget = lane.gather([=](int64_t row) { return Real(budgets[row]); });
      lane.report_bad(budget < 1);
      last = smaller(larger(budget - 1, V(0)), last);
    }
    const V first = smaller(V(Real(gates.min_rounds - 1)), last);
    return {first, last, gates.tail == Tail::kForce ? last : V(-1)};
  }

  template <class Lane, class V = typename Lane::Value>
  static FASTEXIT_INLINE V read_gate(Lane& lane, int i) {
    lane.prefetch();
    V gate = lane.get(kGatePlane, i);
    if constexpr (!kLogits) {
      const auto bad = Gate<V, kLogits>::is_out_of_range(gate);
      lane.report_bad(bad);
      if constexpr (!Lane::kReportsBadValues) gate = select(bad, V(Limits<Real>::kNan), gate);
    }
    return gate;
  }

  template <class Lane, class V>
  FASTEXIT_INLINE V read_gate(Lane& lane, int first, int i, const Window<V>& window) const {
    const V gate = read_gate(lane, i);
    const int round = first + i;
    const bool counts_for_every_row =
        !gates.budgets && round >= gates.min_rounds - 1 && round < gates.max_rounds - 1;
    return counts_for_every_row ? gate : window.template apply<kLogits>(gate, V(Real(round)));
  }

  template <class V>
  FASTEXIT_INLINE Normalizer<V, kLogits> start_normalizer() const {
    if (gates.tail != Tail::kRenormalize) return {V(0), V(1), V(1)};
    return {V(kLogits ? -Limits<Real>::kInfinity : 0), V(0), V(1)};
  }

  // Finds the shift, then the total. A row with no mass at all becomes a forced one.
  template <class Lane, class V>
  FASTEXIT_INLINE void sweep_normalizer(int pass, Lane& lane, Window<V>& window,
                                        Normalizer<V, kLogits>& norm, Chunk chunk) const {
    const bool finds_shift = kLogits && pass == 0;
    for (int i = 0; i < chunk.count; ++i) {
      const V gate = read_gate(lane, chunk.first, i, window);
      if (finds_shift) {
        norm.shift = larger(gate, norm.shift);
      } else {
        const Chances<V> chances = Gate<V, kLogits>::chances(gate);
        norm.total = norm.total + norm.reach * norm.weight(gate, chances);
        norm.reach = norm.reach * chances.stay;
      }
    }
    if (chunk.first + chunk.count < rounds()) return;
    if (finds_shift) {
      norm.shift = select(norm.shift < -Limits<Real>::kMax, V(0), smaller(norm.shift, V(0)));
    } else {
      const auto empty = norm.total == 0;
      window.forced = select(empty, window.last, window.forced);
      norm.total = select(empty, V(1), norm.total);
    }
  }
};

// Calls `visit(Real{}, std::bool_constant<kLogits>{})`.
template <class Visit>
auto with_gate_kind(const Gates& gates, Visit visit) {
  const auto with_real = [&](auto real) {
    return gates.logits ? visit(real, std::true_type{}) : visit(real, std::false_type{});
  };
  return gates.values.dtype == Dtype::kFloat64 ? with_real(double{}) : with_real(float{});
}

}  // namespace fastexit
