// The halting kernel: every output of `halt` from one scan of the gates.
#pragma once

#include "math/exit_rules.h"
#include "math/gate_scan.h"
#include "math/threshold_screen.h"

namespace fastexit {

// Which outputs an instance can write. Those that a call does not want cost it a uniform branch, so
// only the extremes are compiled apart: the lightest job, and the options that need many registers.
enum class HaltVariant { kThresholdOnly, kPlain, kLogOrRenormalized };

template <class Real, bool kLogits, HaltVariant kVariant>
struct HaltForwardScan : GateScan<Real, kLogits> {
  using Base = GateScan<Real, kLogits>;
  static constexpr bool kMayEndEarly = kVariant == HaltVariant::kThresholdOnly;
  static constexpr bool kExtras = kVariant == HaltVariant::kLogOrRenormalized;
  static constexpr bool kSeldomUsed = kExtras, kHasManyValues = !kMayEndEarly;
  // A round's gate is in a register by the time its mass is known, so the two share a plane.
  static constexpr int kMassPlane = Base::kGatePlane;
  // Form 0 of the plain variant leaves out sampling and ACT.
  static constexpr int kForms = kExtras ? 0 : kMayEndEarly ? 1 : 2;
  static constexpr int kFixedPlanes = kMayEndEarly ? 1 : 4;

  template <class V>
  struct State {
    Window<V> window;
    V reach, log_reach, cdf, shifted_cdf, expected_rounds;
    Normalizer<V, kLogits> norm;
    ThresholdRule<V, kLogits> threshold;
    SampleRule<V> sample;
    ActRule<V, kLogits> act;
  };

  HaltForward args;
  Real threshold_limit, act_eps;
  int reach_plane, cdf_plane, act_plane;  // -1 for what is not computed.
  bool finds_threshold, samples;
  ThresholdScreen screen;

  explicit HaltForwardScan(const HaltForward& args)
      : Base(args.gates),
        args(args),
        threshold_limit(Real(1 - args.threshold)),
        act_eps(Real(args.act_eps)),
        reach_plane(this->add_plane(args.reach)),
        cdf_plane(this->add_plane(args.cdf)),
        act_plane(this->add_plane(args.act_weights)),
        finds_threshold(args.threshold_index),
        samples(args.sample_index) {
    if (kMayEndEarly && !args.thresholds.data) screen = {float(threshold_limit), args.gates.rounds};
  }

  int form() const { return samples || act_plane >= 0; }

  // A form computes all that it can, which is cheaper than asking in each round what is wanted.
  FASTEXIT_INLINE void fix(int rounds, int form) {
    this->fix_plain_window(rounds);
    reach_plane = 1, cdf_plane = 2, act_plane = form ? 3 : -1;
    finds_threshold = true, samples &= form;
  }

  FASTEXIT_INLINE bool renormalizes() const {
    return kExtras && args.gates.tail == Tail::kRenormalize;
  }

  FASTEXIT_INLINE int sweeps() const { return renormalizes() ? Base::kNormalizerSweeps : 0; }

  template <class Tile>
  FASTEXIT_INLINE void load(Tile& tile, Chunk chunk, int) const {
    tile.load(args.gates.values, Base::kGatePlane, chunk);
  }

  template <class Lane, class V = typename Lane::Value>
  FASTEXIT_INLINE State<V> start(Lane& lane) const {
    constexpr Real kNan = Limits<Real>::kNan;
    const Window<V> window = this->read_window(lane);
    V limit = threshold_limit, draw = 0, complement = 1;
    if (args.thresholds.data) {
      limit = Base::read(lane, args.thresholds, [](auto t) { return t > 0 ? 1 - t : -1; });
      lane.report_bad(limit < 0);
      limit = select(limit < 0, V(kNan), limit);
    }
    if (!kMayEndEarly && samples && args.draws.data) {
      draw = Base::read_or_zero(lane, args.draws);
      complement = Base::read(lane, args.draws, [](auto u) { return u >= 0 ? 1 - u : -1; });
      const auto good = complement > 0;
      lane.report_bad(!good);
      draw = select(good, draw, V(kNan));
    }
    return {window,
            V(1),
            V(0),
            V(0),
            V(0),
            V(0),
            this->template start_normalizer<V>(),
            ThresholdRule<V, kLogits>::start(limit, window.last),
            SampleRule<V>::start(draw, complement, window.last),
            ActRule<V, kLogits>::start(window.last)};
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void sweep(int pass, Lane& lane, State<V>& state, Chunk chunk) const {
    this->sweep_normalizer(pass, lane, state.window, state.norm, chunk);
  }

  // A back end that reports bad probabilities has to look at all of them.
  template <class Lane>
  static constexpr bool kSkipsGates = kMayEndEarly && (kLogits || !Lane::kReportsBadValues);

  template <class Lane, class V>
  FASTEXIT_INLINE bool is_done(Lane&, const State<V>& state, int next_round) const {
    return kSkipsGates<Lane> && all(state.threshold.index <= Real(next_round));
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void scan(Lane& lane, State<V>& state, Chunk chunk) const {
    if constexpr (kSkipsGates<Lane>) return scan_for_threshold(lane, state, chunk);
    // Side by side in the program, a short row's sigmoids overlap in a CPU core's pipeline.
    constexpr bool kLooksAhead = kLogits && std::is_class_v<V> && Lane::kFixedRounds > 0;
    [[maybe_unused]] Chances<V> ahead[kLooksAhead ? Lane::kFixedRounds : 1];
    if constexpr (kLooksAhead) {
      each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
        ahead[i] = this->chances_at(i, lane.get(Base::kGatePlane, i));
      });
    }
    V round = Real(chunk.first);
    each_step<Lane>(chunk.count, [&](int i) FASTEXIT_INLINE_LAMBDA {
      const V gate = this->read_gate(lane, chunk.first, i, state.window);
      const Chances<V> chances = kLooksAhead ? ahead[i] : this->chances_at(chunk.first + i, gate);
      const V survival = state.reach * chances.stay;
      if (finds_threshold) state.threshold.step(gate, survival, round);
      if constexpr (!kMayEndEarly) {
        write_distribution(lane, i, state, gate, chances, round);
        // In a thread's registers, the step costs less than the test.
        constexpr bool kAlwaysSteps = Lane::kFixedRounds > 0 && !std::is_class_v<V>;
        if (kAlwaysSteps || samples) state.sample.step(state.cdf, survival, round);
        if (act_plane >= 0) {
          lane.set(act_plane, i, state.act.step(gate, chances.stop, V(act_eps), round));
        }
      }
      state.reach = select(round < state.window.last, survival, V(0));
      round = round + 1;
    });
  }

  // Needs no window: the index starts at a row's last round, so later gates cannot move it.
  template <class Lane, class V>
  FASTEXIT_INLINE void scan_for_threshold(Lane& lane, State<V>& state, Chunk chunk) const {
    const int begin = larger(0, this->gates.min_rounds - 1 - chunk.first);
    const int end = smaller(chunk.count, this->gates.max_rounds - 1 - chunk.first);
    if constexpr (kLogits && std::is_same_v<Real, float>) {
      const auto read = [&](int i) FASTEXIT_INLINE_LAMBDA { return Base::read_gate(lane, i); };
      V index;
      if (chunk.count == this->rounds() && screen.applies() &&
          screen.settle<Lane>(begin, end, read, index)) {
        state.threshold.index = smaller(index, state.threshold.index);
        return;
      }
    }
    V round = Real(chunk.first + begin);
    each_step<Lane>(end - begin, [&](int step) FASTEXIT_INLINE_LAMBDA {
      const V gate = Base::read_gate(lane, begin + step);
      state.reach = state.reach * Gate<V, kLogits>::chances(gate).stay;
      state.threshold.step(gate, state.reach, round);
      round = round + 1;
    });
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void write_distribution(Lane& lane, int i, State<V>& state, V gate,
                                          Chances<V> chances, V round) const {
    V mass = state.reach * chances.stop;
    V cdf = state.cdf = advance_cdf(state.cdf, mass, chances.stay);
    state.expected_rounds = state.expected_rounds + state.reach;
    if (kExtras && args.log_mass) {
      const Chances<V> logs = Gate<V, kLogits>::log_chances(gate);
      const V log_weight = renormalizes() ? state.norm.log_weight(logs.stop) : logs.stop;
      mass = select(state.window.contains(round), state.log_reach + log_weight,
                    V(-Limits<Real>::kInfinity));
      state.log_reach = state.log_reach + logs.stay;
    } else if (renormalizes()) {
      // This sum repeats the one that made the total, so the cdf ends at exactly 1.
      const V shifted = state.reach * state.norm.weight(gate, chances);
      state.shifted_cdf = state.shifted_cdf + shifted;
      mass = select(state.window.contains(round), shifted / state.norm.total, V(0));
      cdf = select(round < state.window.first, V(0), state.shifted_cdf / state.norm.total);
    }
    lane.set(kMassPlane, i, mass);
    if (reach_plane >= 0) lane.set(reach_plane, i, state.reach);
    if (cdf_plane >= 0) lane.set(cdf_plane, i, cdf);
  }

  template <class Lane, class V>
  FASTEXIT_INLINE void finish(Lane& lane, const State<V>& state) const {
    if (args.threshold_index) lane.write_index(args.threshold_index, state.threshold.index);
    if constexpr (!kMayEndEarly) {
      if (args.expected_rounds) lane.write(args.expected_rounds, state.expected_rounds);
      if (samples && args.sample_index) lane.write_index(args.sample_index, state.sample.index);
      if (act_plane < 0) return;
      if (args.act_index) lane.write_index(args.act_index, state.act.index);
      if (args.act_remainder) lane.write(args.act_remainder, state.act.remainder);
      if (args.ponder_cost) lane.write(args.ponder_cost, state.act.index + 1 + state.act.remainder);
    }
  }

  template <class Tile>
  FASTEXIT_INLINE void store(Tile& tile, Chunk chunk) const {
    if constexpr (!kMayEndEarly) {
      const int64_t row_stride = args.rounds_first ? 1 : this->rounds();
      const int64_t round_stride = args.rounds_first ? args.gates.rows : 1;
      const auto store_to = [&](void* data, int plane) FASTEXIT_INLINE_LAMBDA {
        const RealMatrix output{{data, Limits<Real>::kDtype, row_stride, round_stride}};
        if (plane >= 0 && data) tile.store(output, plane, chunk);
      };
      store_to(args.reach, reach_plane);
      store_to(args.mass, kMassPlane);
      store_to(args.cdf, cdf_plane);
      store_to(args.act_weights, act_plane);
    }
  }
};

// Calls `run` with the scan that serves `args`.
template <class Run>
auto with_scan(const HaltForward& args, Run run) {
  return with_gate_kind(args.gates, [&](auto real, auto logits) {
    using Real = decltype(real);
    constexpr bool kLogits = decltype(logits)::value;
    if (!args.mass && !args.sample_index && !args.act_weights) {
      return run(HaltForwardScan<Real, kLogits, HaltVariant::kThresholdOnly>(args));
    }
    if (args.log_mass || args.gates.tail == Tail::kRenormalize) {
      return run(HaltForwardScan<Real, kLogits, HaltVariant::kLogOrRenormalized>(args));
    }
    return run(HaltForwardScan<Real, kLogits, HaltVariant::kPlain>(args));
  });
}

}  // namespace fastexit
