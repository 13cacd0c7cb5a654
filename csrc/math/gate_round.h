// One round of an exit rule, with the row's state kept in memory between calls. The arithmetic is
// the halting kernel's, in its order, so the two choose the same round.
#pragma once

#include "api/gate_round.h"
#include "math/exit_rules.h"
#include "math/storage.h"

namespace fastexit {

// `Rows` is the rows that one value covers. Its `gather(read)` makes a value from `read(row)`, its
// `scatter(value, write)` calls `write(row, item)`, and its `screen(gate, bad)` deals with
// probabilities out of range.
template <class RealType, bool kLogits>
struct GateRoundStep {
  using Real = RealType;
  GateRound args;

  template <class Rows, class V = typename Rows::Value>
  FASTEXIT_INLINE void operator()(Rows& rows) const {
    using G = Gate<V, kLogits>;
    V round = Real(args.round_index);
    if (args.round_indices) {
      round = rows.gather([&](int64_t row) { return Real(args.round_indices[row]); });
    }
    V gate = 0;
    with_storage<Real>(args.dtype, [&](auto stored) FASTEXIT_INLINE_LAMBDA {
      const auto* gates = static_cast<const decltype(stored)*>(args.gates);
      gate = rows.gather([&](int64_t row) { return widen(gates[row * args.gate_stride]); });
    });
    if constexpr (!kLogits) gate = rows.screen(gate, G::is_out_of_range(gate));
    gate = select(round < Real(args.min_rounds - 1), V(G::kNever), gate);
    const Chances<V> chances = G::chances(gate);

    const auto decide = [&](auto fires) FASTEXIT_INLINE_LAMBDA {
      rows.scatter(select(fires, V(1), V(0)),
                   [&](int64_t row, Real item) { args.stop[row] = item != 0; });
    };
    const V endless = Limits<Real>::kInfinity;  // The caller forces the last round.
    if (args.rule == ExitRule::kThreshold) {
      const V survival = recall<1>(rows, 0) * chances.stay;
      const auto rule = ThresholdRule<V, kLogits>::start(V(Real(1 - args.setting)), endless);
      decide(rule.fires(gate, survival, round));
      keep<1>(rows, 0, survival);
    } else if (args.rule == ExitRule::kSample) {
      const V reach = recall<3>(rows, 0), draw = recall<3>(rows, 2);
      const V survival = reach * chances.stay;
      const V cdf = advance_cdf(recall<3>(rows, 1), reach * chances.stop, chances.stay);
      decide(SampleRule<V>::start(draw, 1 - draw, endless).fires(cdf, survival));
      keep<3>(rows, 0, survival);
      keep<3>(rows, 1, cdf);
      keep<3>(rows, 2, draw);
    } else {
      // A round's stop chance is subtracted only in the next one. Until then the memory holds both
      // of its possible weights, since the caller may yet force it.
      const V remainder = recall<2>(rows, 0) - recall<2>(rows, 1);
      auto rule = ActRule<V, kLogits>::start(endless);
      rule.remainder = remainder;
      rule.step(gate, chances.stop, V(Real(args.setting)), round);
      decide(rule.index == round);
      keep<2>(rows, 0, remainder);
      keep<2>(rows, 1, chances.stop);
    }
  }

  template <int kWidth, class Rows>
  FASTEXIT_INLINE auto recall(const Rows& rows, int slot) const {
    return rows.gather([&](int64_t row) { return Real(args.memory[row * kWidth + slot]); });
  }

  template <int kWidth, class Rows, class V>
  FASTEXIT_INLINE void keep(const Rows& rows, int slot, V value) const {
    rows.scatter(value,
                 [&](int64_t row, Real item) { args.next_memory[row * kWidth + slot] = item; });
  }
};

// Calls `run` with the step that serves `args`.
template <class Run>
auto with_step(const GateRound& args, Run run) {
  if (args.dtype == Dtype::kFloat64) {
    return args.logits ? run(GateRoundStep<double, true>{args})
                       : run(GateRoundStep<double, false>{args});
  }
  return args.logits ? run(GateRoundStep<float, true>{args})
                     : run(GateRoundStep<float, false>{args});
}

}  // namespace fastexit
