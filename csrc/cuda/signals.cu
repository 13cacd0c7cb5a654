// Reduces each pair of rows to a few numbers. When rows are few and long, several warps take turns
// along each, and a second kernel merges their summaries in a fixed order.
#include "cuda/share.cuh"
#include "math/signals_readout.h"
#include "math/signals_state_change.h"

namespace fastexit::cuda {
namespace {

// With two rows, a thread has six 16-byte loads in flight.
template <class Stored>
using RowShare = Share<Stored, 3>;

// Calls `visit(now, before, stretch)` with this thread's share of each stretch of the two rows.
template <class Stored, bool kCompare, class Visit>
__device__ __forceinline__ void each_share(const RowPairs& rows, const Member& member,
                                           Stored padding, Visit visit) {
  using Items = typename RowShare<Stored>::Items;
  const RowIndex index = rows.shape.locate(member.row);
  const Stored *current = rows.current.at<Stored>(index),
               *previous = kCompare ? rows.previous.at<Stored>(index) : current;
  const int64_t length = rows.shape.length;
  const RowShare<Stored> start(member, 0, length);
  // Nearly all stretches of a long row are whole and aligned, and need no test of their own.
  const int64_t whole =
      is_aligned<16>(current) && is_aligned<16>(previous) && member.lanes == kWarpSize
          ? length / (kWarpSize * RowShare<Stored>::kSize)
          : 0;
#pragma unroll 1
  for (int64_t stretch = member.part;; stretch += rows.parts) {
    Items now, before;
    if (stretch < whole) {
      const int64_t first = start.first + stretch * (kWarpSize * RowShare<Stored>::kSize);
      now = RowShare<Stored>::load_whole(current + first);
      before = kCompare ? RowShare<Stored>::load_whole(previous + first) : now;
    } else {
      const RowShare<Stored> share(member, stretch, length);
      if (share.first >= length) return;
      now = share.load(current, padding);
      before = kCompare ? share.load(previous, padding) : now;
    }
    visit(now, before, stretch);
  }
}

template <class Stored, bool kCompare>
struct ReadoutReducer {
  using Args = ReadoutSignals;
  using Real = RealFor<Stored>;
  using Summary = Readout<Real, kCompare>;
  static constexpr int kSize = RowShare<Stored>::kSize;

  static __device__ __forceinline__ Summary summarize(const RowPairs& rows, const Member& member) {
    const Stored masked = narrow<Stored>(-Limits<Real>::kInfinity);
    const auto share_at = [&](int stretch) {
      return RowShare<Stored>(member, stretch, rows.shape.length);
    };
    Summary readout;  // Until the end, its two tops are those of whole shares.
    int top_stretch = -1;
    bool is_guarded = false;  // A row with one masked logit tends to have many.
    each_share<Stored, kCompare>(
        rows, member, masked, [&](const auto& now, const auto& before, int stretch) {
          Real share_top = -Limits<Real>::kInfinity, previous_top = readout.previous_top;
#pragma unroll
          for (int k = 0; k < kSize; ++k) {
            share_top = raised_to(share_top, now[k]);
            if constexpr (kCompare) previous_top = raised_to(previous_top, before[k]);
          }
          TopTwo<Real> top = readout.top;
          if (share_top > top.first) top_stretch = stretch;
          top.add(share_top);
          readout.raise(top.first, previous_top);
          readout.top = top;

          // Summed apart first, so that a long row's rounding errors grow more slowly.
          const Real origin = origin_of(top.first), previous_origin = origin_of(previous_top);
          SoftmaxSums<Real> sums;
          const auto add_share = [&](auto guarded) {
            constexpr bool kGuarded = decltype(guarded)::value;
            sums = with_logit<kCompare, kGuarded>(now[0] - origin, before[0] - previous_origin);
#pragma unroll
            for (int k = 1; k < kSize; ++k) {
              sums = with_logit<kCompare, kGuarded>(now[k] - origin, before[k] - previous_origin,
                                                    sums);
            }
          };
          if (!is_guarded) {
            add_share(std::false_type{});
            const Real probe = kCompare ? sums.moment + sums.drift : sums.moment;
            is_guarded = probe != probe;
          }
          if (is_guarded) {
            add_share(std::true_type{});
            if (sums.mass != sums.mass) {
              readout.first_nan =
                  smaller(readout.first_nan,
                          find(share_at(stretch), now, [](Real logit) { return logit != logit; }));
            }
          }
          readout.sums.template add<kCompare>(sums);
        });
    // Reading the top's share again costs less than following two tops through every logit.
    if (top_stretch >= 0) {
      const RowShare<Stored> share = share_at(top_stretch);
      const auto now = share.load(rows.current.at<Stored>(rows.shape.locate(member.row)), masked);
      TopTwo<Real> own;
#pragma unroll
      for (int k = 0; k < kSize; ++k) own.add(now[k]);
      readout.top.second = raised_to(readout.top.second, own.second);
      readout.answer = find(share, now, [&](Real logit) { return logit == own.first; });
    }
    return readout;
  }

  // The position in the row of the share's first match.
  template <class Items, class Matches>
  static __device__ __forceinline__ int find(const RowShare<Stored>& share, const Items& items,
                                             Matches matches) {
    int item = -1;
#pragma unroll
    for (int k = kSize - 1; k >= 0; --k) item = matches(items[k]) ? k : item;
    return item < 0 ? Summary::kNowhere : int(share.first) + share.offset(item);
  }
};

template <class Stored>
struct ChangeReducer {
  using Args = StateChange;
  using Real = RealFor<Stored>;
  using Summary = ChangeSums<Real>;

  static __device__ __forceinline__ Summary summarize(const RowPairs& rows, const Member& member) {
    Summary total;
    each_share<Stored, true>(rows, member, {}, [&](const auto& now, const auto& before, int) {
      Summary sums;
#pragma unroll
      for (int k = 0; k < RowShare<Stored>::kSize; ++k) sums.add(now[k], before[k]);
      total.merge(sums);
    });
    return total;
  }
};

template <class Summary>
__device__ __forceinline__ void merge_team(const Member& member, Summary& summary) {
  member.reduce(summary, [](Summary& own, const Summary& other) { own.merge(other); });
}

template <class Reducer>
__global__ void __launch_bounds__(kTeamBlockThreads)
    summarize_kernel(const Teams teams, const typename Reducer::Args args) {
  using Summary = typename Reducer::Summary;
  static_assert(sizeof(Summary) <= kPartialFloats * sizeof(typename Reducer::Real));
  const Member member = teams.member();
  Summary summary = Reducer::summarize(args.rows, member);
  merge_team(member, summary);
  if (!member.leads()) return;
  if (teams.parts == 1) {
    summary.template write<typename Reducer::Real>(args, member.row);
  } else {
    static_cast<Summary*>(args.rows.partials)[member.row * teams.parts + member.part] = summary;
  }
}

template <class Args, class Summary, class Real>
__global__ void __launch_bounds__(kTeamBlockThreads)
    merge_kernel(const Teams teams, const Args args) {
  const Member member = teams.member();
  const int parts = args.rows.parts;
  Summary summary;
#pragma unroll 1
  for (int part = member.lane; part < parts; part += member.lanes) {
    summary.merge(static_cast<const Summary*>(args.rows.partials)[member.row * parts + part]);
  }
  merge_team(member, summary);
  if (member.leads()) summary.template write<Real>(args, member.row);
}

template <class Stored, class Reducer, class Args>
Error reduce_rows(const Args& args, void* stream) {
  const RowShape& shape = args.rows.shape;
  const int parts = args.rows.parts;
  const Error error =
      Teams::plan(shape.rows, parts, ceil_div<int64_t>(shape.length, RowShare<Stored>::kSize))
          .run(summarize_kernel<Reducer>, stream, args);
  if (error || parts == 1) return error;
  return Teams::plan(shape.rows, 1, parts)
      .run(merge_kernel<Args, typename Reducer::Summary, RealFor<Stored>>, stream, args);
}

}  // namespace

template <>
Error run(const ReadoutSignals& args, void* stream) {
  return with_any_storage(args.rows.shape.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return args.kl ? reduce_rows<Stored, ReadoutReducer<Stored, true>>(args, stream)
                   : reduce_rows<Stored, ReadoutReducer<Stored, false>>(args, stream);
  });
}

template <>
Error run(const StateChange& args, void* stream) {
  return with_any_storage(args.rows.shape.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    return reduce_rows<Stored, ChangeReducer<Stored>>(args, stream);
  });
}

}  // namespace fastexit::cuda
