// Reduces each pair of rows to a few numbers. When rows are few and long, several warps take turns
// along each, and a second kernel merges their summaries in a fixed order.
#include "cuda/share.cuh"
#include "math/readout.h"
#include "math/state_change.h"

namespace fastexit::cuda {
namespace {

// With two rows, a thread has four 16-byte loads in flight.
template <class Stored>
using RowShare = Share<Stored, 2>;

template <class Stored, class Visit>
__device__ __forceinline__ void each_share(const RowPairs& rows, const Member& member,
                                           Visit visit) {
  const int64_t length = rows.shape.length;
#pragma unroll 1
  for (int64_t stretch = member.part;; stretch += rows.parts) {
    const RowShare<Stored> share(member, stretch, length);
    if (share.first >= length) return;
    visit(share, stretch);
  }
}

template <class Stored, bool kCompare>
struct ReadoutReducer {
  using Args = ReadoutSignals;
  using Real = RealFor<Stored>;
  using Summary = Readout<Real, kCompare>;
  static constexpr int kSize = RowShare<Stored>::kSize;

  static __device__ __forceinline__ Summary summarize(const RowPairs& rows, const Member& member) {
    const RowIndex index = rows.shape.locate(member.row);
    const Stored *current = rows.current.at<Stored>(index),
                 *previous = rows.previous.at<Stored>(index);
    const Stored masked = narrow<Stored>(-Limits<Real>::kInfinity);
    Summary readout;
    int64_t top_stretch = -1;
    bool is_guarded = false;  // A row with one masked logit tends to have many.
    each_share<Stored>(rows, member, [&](const RowShare<Stored>& share, int64_t stretch) {
      const auto now = share.load(current, masked);
      const auto before = kCompare ? share.load(previous, masked) : now;
      TopTwo<Real> top = readout.top;
      Real previous_top = readout.previous_top;
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        top.add(now[k]);
        if constexpr (kCompare) previous_top = raised_to(previous_top, before[k]);
      }
      if (top.first > readout.top.first) top_stretch = stretch;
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
          sums = with_logit<kCompare, kGuarded>(now[k] - origin, before[k] - previous_origin, sums);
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
          readout.first_nan = smaller(readout.first_nan,
                                      find(share, now, [](Real logit) { return logit != logit; }));
        }
      }
      readout.sums.template add<kCompare>(sums);
    });
    // Reading one share again costs less than following the top's position through every logit.
    if (top_stretch >= 0) {
      const RowShare<Stored> share(member, top_stretch, rows.shape.length);
      readout.answer = find(share, share.load(current, masked),
                            [&](Real logit) { return logit == readout.top.first; });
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
    const RowIndex index = rows.shape.locate(member.row);
    Summary total;
    each_share<Stored>(rows, member, [&](const RowShare<Stored>& share, int64_t) {
      const auto now = share.load(rows.current.at<Stored>(index));
      const auto before = share.load(rows.previous.at<Stored>(index));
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
