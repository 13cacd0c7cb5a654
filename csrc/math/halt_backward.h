// The gradient of every float output of the halting kernel, recomputed from the gates.
#pragma once

#include "math/exit_rules.h"
#include "math/gate_scan.h"

namespace fastexit {

// kExtras: the instance also serves log masses and the renormalized tail.
template <class Real, bool kLogits, bool kExtras>
struct HaltBackwardScan : GateScan<Real, kLogits> {
  using Base = GateScan<Real, kLogits>;
  static constexpr bool kReverse = true, kSeldomUsed = kExtras, kHasManyValues = true;
  static constexpr int kForms = kExtras ? 0 : 1, kFixedPlanes = 6;

  template <class V>
  struct Prefix {
    V reach;
    V act_remainder;
  };

  template <class V>
  struct State {
    Window<V> window;
    Normalizer<V, kLogits> norm;
    V grad_expected_rounds;
    V grad_remainder;  // The scan adds the gradient of the weight that holds the remainder.
    V act_index;
    Prefix<V> prefix{V(1), V(1)};
    V grad_reach = 0;   // Of the round after the one being scanned.
    V later_grads = 0;  // Summed over later rounds: of the log mass, or of the renormalized cdf.
    V mean_grad = 0;    // Of the renormalized masses, weighted by them.
    V sweep_reach = 1, sweep_cdf = 0;
  };

  HaltBackward args;
  Real act_eps;
  bool has_distribution, has_act;
  int reach_plane, grad_reach_plane, grad_mass_plane, grad_cdf_plane, grad_act_plane;

  explicit HaltBackwardScan(const HaltBackward& args)
      : Base(args.gates),
        args(args),
        act_eps(Real(args.act_eps)),
        has_distribution(args.grad_reach.data || args.grad_mass.data || args.grad_cdf.data ||
                         args.grad_expected_rounds.data),
        has_act(args.grad_act_weights.data || args.grad_act_remainder.data ||
                args.grad_ponder_cost.data),
        reach_plane(this->add_plane(true)),
        grad_reach_plane(this->add_plane(args.grad_reach.data)),
        grad_mass_plane(this->add_plane(args.grad_mass.data)),
        grad_cdf_plane(this->add_plane(args.grad_cdf.data)),
        grad_act_plane(this->add_plane(args.grad_act_weights.data)) {}

  // A gradient that is absent is not loaded, and so its plane stays at zero.
  FASTEXIT_INLINE void fix(int rounds, int) {
    this->fix_plain_window(rounds);
    reach_plane = 1, grad_reach_plane = 2, grad_mass_plane = 3, grad_cdf_plane = 4;
    grad_act_plane = 5;
  }

  FASTEXIT_INLINE bool is_log() const { return kExtras && args.log_mass; }

  FASTEXIT_INLINE bool renormalizes() const {
    return kExtras && args.gates.tail == Tail::kRenormalize;
  }

  FASTEXIT_INLINE int sweeps() const { return renormalizes() ? Base::kNormalizerSweeps + 1 : 0; }

  template <class Tile>
  FASTEXIT_INLINE void load(Tile& tile, Chunk chunk, int pass) const {
    const auto load_grad = [&](const Matrix& grad, int plane) FASTEXIT_INLINE_LAMBDA {
      if (grad.data) tile.load(RealMatrix{grad}, plane, chunk);
    };
    if (pass == kScanPass || pass == Base::kNormalizerSweeps) {
      load_grad(args.grad_mass, grad_mass_plane);
      load_grad(args.grad_cdf, grad_cdf_plane);
    }
    if (pass == kScanPass) {
      load_grad(args.grad_reach, grad_reach_plane);
      load_grad(args.grad_act_weights, grad_act_plane);
    }
    // Last, since widening the gates waits for their load, and would hold up the others.
    tile.load(args.gates.values, Base::kGatePlane, chunk);
  }

  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE State<V> start(Lane& lane) const {
    const Window<V> window = this->read_window(lane);
    return {window, this->template start_normalizer<V>(),
            Base::read_or_zero(lane, args.grad_expected_rounds),
            Base::read_or_zero(lane, args.grad_act_remainder) +
                Base::read_or_zero(lane, args.grad_ponder_cost),
            window.last};
  }

  template <class Lane, class V = typename Lane::Value>
  static FASTEXIT_INLINE V get_or_zero(Lane& lane, int plane, int i) {
    return plane >= 0 ? lane.get(plane, i) : V(0);
  }

  // Outside the window a mass is a constant, so its gradient is dropped, even a NaN one.
  template <class Lane, class V>
  FASTEXIT_INLINE V read_grad_mass(Lane& lane, int i, const Window<V>& window, V round) const {
    return select(window.contains(round), get_or_zero(lane, grad_mass_plane, i), V(0));
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void sweep(int pass, Lane& lane, State<V>& state, Chunk chunk) const {
    if (pass < Base::kNormalizerSweeps) {
      return this->sweep_normalizer(pass, lane, state.window, state.norm, chunk);
    }
    V round = Real(chunk.first);
    for (int i = 0; i < chunk.count; ++i, round = round + 1) {
      V term = read_grad_mass(lane, i, state.window, round);
      if (!is_log()) {
        const V gate = this->read_gate(lane, chunk.first, i, state.window);
        const Chances<V> chances = Gate<V, kLogits>::chances(gate);
        const V mass = state.sweep_reach * state.norm.weight(gate, chances) / state.norm.total;
        state.sweep_reach = state.sweep_reach * chances.stay;
        state.sweep_cdf = state.sweep_cdf + mass;
        term = term * mass + get_or_zero(lane, grad_cdf_plane, i) * state.sweep_cdf;
      }
      // A row that was forced for want of mass is not divided by its total.
      state.mean_grad = state.mean_grad + select(state.window.forced < 0, term, V(0));
    }
  }

  // A GPU's thread that has its planes in memory saves the second sigmoid of a round. `replay`
  // leaves the less likely chance in place of the gate, negated if that is the chance to stop.
  template <class Lane>
  static constexpr bool kKeepsChances =
      kLogits && !kExtras && !Lane::kFixedRounds && !std::is_class_v<typename Lane::Value>;

  template <class Lane, class V>
  FASTEXIT_INLINE Chances<V> recall_chances(Lane& lane, int first, int i, V gate) const {
    if constexpr (kKeepsChances<Lane>) {
      const V kept = lane.get(Base::kGatePlane, i), unlikely = magnitude(kept);
      return is_signed(kept) ? Chances<V>{unlikely, 1 - unlikely}
                             : Chances<V>{1 - unlikely, unlikely};
    } else {
      return this->chances_at(first + i, gate);
    }
  }

  // A second replay of a chunk finds the same ACT index, since the index only moves earlier.
  template <class Lane, class V>
  FASTEXIT_INLINE void replay(Lane& lane, State<V>& state, Chunk chunk) const {
    ActRule<V, kLogits> act{state.prefix.act_remainder, state.act_index};
    V round = Real(chunk.first);
    each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
      const V gate = this->read_gate(lane, chunk.first, i, state.window);
      const Chances<V> chances = this->chances_at(chunk.first + i, gate);
      if constexpr (kKeepsChances<Lane>) {
        lane.set(Base::kGatePlane, i, gate < 0 ? -chances.stop : chances.stay);
      }
      lane.set(reach_plane, i, state.prefix.reach);
      state.prefix.reach = state.prefix.reach * chances.stay;
      if (has_act) act.step(gate, chances.stop, V(act_eps), round);
      round = round + 1;
    });
    state.prefix.act_remainder = act.remainder;
    state.act_index = act.index;
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void scan(Lane& lane, State<V>& state, Chunk chunk) const {
    V round = Real(chunk.first + chunk.count - 1);
    each_step<Lane>(chunk.count, [&](int step) FASTEXIT_INLINE_LAMBDA {
      const int i = chunk.count - 1 - step;
      const V gate = this->read_gate(lane, chunk.first, i, state.window);
      const Chances<V> chances = recall_chances(lane, chunk.first, i, gate);
      V grad = 0;
      if (has_distribution) grad = distribution_gradient(lane, i, state, gate, chances, round);
      if (has_act) grad = grad + act_gradient(lane, i, state, chances, round);
      lane.set(Base::kGatePlane, i, select(state.window.uses_gate(round), grad, V(0)));
      round = round - 1;
    });
  }

  template <class Lane, class V>
  FASTEXIT_INLINE V distribution_gradient(Lane& lane, int i, State<V>& state, V gate,
                                          Chances<V> chances, V round) const {
    const V reach = lane.get(reach_plane, i);
    V grad_mass = read_grad_mass(lane, i, state.window, round), grad = 0, weight = chances.stop;
    if (is_log()) {
      grad = log_mass_gradient(chances, grad_mass, state.later_grads);
      state.later_grads = state.later_grads + grad_mass;
      if (!renormalizes()) return grad;
      grad_mass = 0;
    }
    if (renormalizes()) {
      if (grad_cdf_plane >= 0) {
        state.later_grads = state.later_grads + lane.get(grad_cdf_plane, i);
        grad_mass = grad_mass + state.later_grads;
      }
      grad_mass = (grad_mass - state.mean_grad) / state.norm.total;
      weight = state.norm.weight(gate, chances);
    } else if (grad_cdf_plane >= 0) {
      // As 1 - survival, the cdf has a gradient in which nothing cancels.
      state.grad_reach = state.grad_reach - lane.get(grad_cdf_plane, i);
    }
    grad = grad + reverse_round<kLogits>(reach, chances, weight, grad_mass, state.grad_reach);
    const V own = get_or_zero(lane, grad_reach_plane, i) + state.grad_expected_rounds;
    state.grad_reach = state.grad_reach + select(state.window.reaches(round), own, V(0));
    return grad;
  }

  // log mass = log stop + the log stays before it. A derivative that is infinite counts as 0.
  template <class V>
  static FASTEXIT_INLINE V log_mass_gradient(Chances<V> chances, V own, V later) {
    if constexpr (kLogits) {
      return own * chances.stay - later * chances.stop;
    } else {
      return select(chances.stop == 0, V(0), own / chances.stop) -
             select(chances.stay == 0, V(0), later / chances.stay);
    }
  }

  // A stop chance before the exit is its own round's weight, and comes out of the remainder.
  template <class Lane, class V>
  FASTEXIT_INLINE V act_gradient(Lane& lane, int i, State<V>& state, Chances<V> chances,
                                 V round) const {
    const V own = get_or_zero(lane, grad_act_plane, i);
    state.grad_remainder = state.grad_remainder + select(round == state.act_index, own, V(0));
    const V grad_stop = own - state.grad_remainder;
    const V grad = kLogits ? grad_stop * chances.stop * chances.stay : grad_stop;
    return select(round < state.act_index, grad, V(0));
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void finish(Lane&, const State<V>&) const {}

  template <class Tile>
  FASTEXIT_INLINE void store(Tile& tile, Chunk chunk) const {
    tile.store(args.grad_gates, Base::kGatePlane, chunk);
  }
};

template <class Run>
auto with_scan(const HaltBackward& args, Run run) {
  return with_gate_kind(args.gates, [&](auto real, auto logits) {
    using Real = decltype(real);
    constexpr bool kLogits = decltype(logits)::value;
    if (args.log_mass || args.gates.tail == Tail::kRenormalize) {
      return run(HaltBackwardScan<Real, kLogits, true>(args));
    }
    return run(HaltBackwardScan<Real, kLogits, false>(args));
  });
}

}  // namespace fastexit
