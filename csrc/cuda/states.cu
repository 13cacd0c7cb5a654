// Mixing and selecting hidden states. A team takes one part of a row through every round, and keeps
// the sum, or the result's gradient, in registers.
#include "cuda/share.cuh"
#include "cuda/state_list.cuh"
#include "math/states.h"

namespace fastexit::cuda {
namespace {

constexpr int kThreadBytes = kStatePartBytes / kWarpSize;

template <class Stored>
using StateShare = Share<Stored, kThreadBytes / sizeof(uint4)>;

Teams plan_teams(const RowShape& shape) {
  const int64_t bytes = shape.length * shape.item_bytes();
  return Teams::plan(shape.rows, static_cast<int>(ceil_div<int64_t>(bytes, kStatePartBytes)),
                     ceil_div<int64_t>(bytes, kThreadBytes));
}

template <class Stored>
__global__ void __launch_bounds__(kTeamBlockThreads)
    mix_kernel(const Teams teams, const Mix mix, const __grid_constant__ DeviceStates states,
               Stored* mixed) {
  using Real = RealFor<Stored>;
  constexpr int kSize = StateShare<Stored>::kSize;
  const Member member = teams.member();
  if (!member.active) return;
  const RowIndex index = mix.shape.locate(member.row);
  const StateShare<Stored> share(member, member.part, mix.shape.length);

  Real sums[kSize] = {};
  each_coefficient<Real>(mix, member.row, [&](int round, Real coefficient) {
    if (coefficient == 0) return;
    const auto state = share.load(states.at<Stored>(round, index));
#pragma unroll
    for (int k = 0; k < kSize; ++k) sums[k] = multiply_add(state[k], coefficient, sums[k]);
  });
  const auto result = StateShare<Stored>::Items::of([&](int k) { return narrow<Stored>(sums[k]); });
  share.store(mixed + member.row * mix.shape.length, result);
}

template <class Stored>
__global__ void __launch_bounds__(kTeamBlockThreads)
    mix_backward_kernel(const Teams teams, const Mix mix, const Rows grad_mixed,
                        const __grid_constant__ DeviceStates states,
                        const __grid_constant__ DeviceStates grad_states,
                        RealFor<Stored>* partial_dots) {
  using Real = RealFor<Stored>;
  constexpr int kSize = StateShare<Stored>::kSize;
  const Member member = teams.member();
  const RowIndex index = mix.shape.locate(member.row);
  const StateShare<Stored> share(member, member.part, mix.shape.length);
  const int64_t first_dot = (member.row * teams.parts + member.part) * mix.rounds;

  const auto grad = share.load(grad_mixed.at<Stored>(index));
  each_coefficient<Real>(mix, member.row, [&](int round, Real coefficient) {
    if (partial_dots) {
      const auto state = share.load(states.at<Stored>(round, index));
      Real dot = 0;
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        dot = multiply_add(grad[k], coefficient == 0 ? finite_or_zero(state[k]) : state[k], dot);
      }
      dot = member.sum(dot);
      if (member.leads()) partial_dots[first_dot + round] = dot;
    }
    if (member.active && grad_states.states.present()) {
      typename StateShare<Stored>::Items scaled{};
      if (coefficient != 0) {
        scaled = scaled.of([&](int k) { return narrow<Stored>(grad[k] * coefficient); });
      }
      share.store(grad_states.at<Stored>(round, index), scaled);
    }
  });
}

template <class Real>
__global__ void __launch_bounds__(kTeamBlockThreads)
    weight_gradient_kernel(const Teams teams, const Mix mix, const Real* partial_dots, int parts,
                           const Matrix grad_weights) {
  const Member member = teams.member();
  for (int round = 0; round < mix.rounds; ++round) {
    Real dot = 0;
    for (int part = member.lane; part < parts; part += member.lanes) {
      dot += partial_dots[(member.row * parts + part) * mix.rounds + round];
    }
    dot = member.sum(dot);
    if (member.leads()) cell<Real>(grad_weights, member.row, round) = dot;
  }
  if (mix.interpolate && member.leads()) chain_interpolation<Real>(mix, member.row, grad_weights);
}

// Every dtype is copied as if it were bfloat16.
__global__ void __launch_bounds__(kTeamBlockThreads)
    select_kernel(const Teams teams, const SelectStates args,
                  const __grid_constant__ DeviceStates states) {
  using Word = BFloat16;
  const Member member = teams.member();
  if (!member.active) return;
  const RowIndex index = args.shape.locate(member.row);
  const int64_t words = args.shape.length * args.shape.item_bytes() / sizeof(Word);
  const StateShare<Word> share(member, member.part, words);
  const int chosen = clamp_index(args.index[member.row], args.rounds);

  Word* const selected = args.selected.at<Word>(index);
  if (chosen >= 0) {
    Word* const state = states.at<Word>(chosen, index);
    share.store(args.backward ? state : selected, share.load(args.backward ? selected : state));
  } else if (!args.backward) {
    share.store(selected, {});
  }
  if (!args.backward) return;
  for (int round = 0; round < args.rounds; ++round) {
    if (round != chosen) share.store(states.at<Word>(round, index), {});
  }
}

}  // namespace

template <>
Error run(const MixForward& args, void* stream) {
  DeviceStates states{};
  if (const Error error = states.upload(args.states, args.mix.rounds, stream)) return error;
  return with_any_storage(args.mix.shape.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return plan_teams(args.mix.shape)
        .run(mix_kernel<Stored>, stream, args.mix, states, static_cast<Stored*>(args.mixed));
  });
}

template <>
Error run(const MixBackward& args, void* stream) {
  const Mix& mix = args.mix;
  DeviceStates states{}, grad_states{};
  if (const Error error = states.upload(args.states, mix.rounds, stream)) return error;
  if (const Error error = grad_states.upload(args.grad_states, mix.rounds, stream)) return error;
  const Teams teams = plan_teams(mix.shape);
  return with_any_storage(mix.shape.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    auto* const dots = static_cast<RealFor<Stored>*>(args.partial_dots);
    const Error error = teams.run(mix_backward_kernel<Stored>, stream, mix, args.grad_mixed, states,
                                  grad_states, dots);
    if (error || !dots) return error;
    return Teams::plan(teams.rows, 1, teams.parts)
        .run(weight_gradient_kernel<RealFor<Stored>>, stream, mix, dots, teams.parts,
             args.grad_weights);
  });
}

template <>
Error run(const SelectStates& args, void* stream) {
  DeviceStates states{};
  if (const Error error = states.upload(args.states, args.rounds, stream)) return error;
  return plan_teams(args.shape).run(select_kernel, stream, args, states);
}

}  // namespace fastexit::cuda
