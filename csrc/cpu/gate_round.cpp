#include "math/gate_round.h"

#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

// Consecutive rows, one a lane. Lanes past `count` compute on zeros and are not stored.
template <class Real>
struct VectorOfRows {
  using Value = Vector<Real>;
  int64_t first;
  int count;
  bool saw_bad_value = false;

  template <class Read>
  FASTEXIT_INLINE Value gather(Read read) const {
    Real items[kLanes<Real>] = {};
    for (int i = 0; i < count; ++i) items[i] = read(first + i);
    return Value::load(items);
  }

  template <class Write>
  FASTEXIT_INLINE void scatter(Value value, Write write) const {
    Real items[kLanes<Real>];
    value.store(items);
    for (int i = 0; i < count; ++i) write(first + i, items[i]);
  }

  FASTEXIT_INLINE Value screen(Value gate, Mask<Real> bad) {
    saw_bad_value |= any(bad);
    return select(bad, Value(Limits<Real>::kNan), gate);
  }
};

// `step` is a copy, which no store can alias.
template <class Step, class Real = typename Step::Real>
Status step_rows(const Step step, int64_t begin, int64_t end) {
  VectorOfRows<Real> rows{begin, kLanes<Real>};
  if (step.args.gate_stride == 1) {
    Step dense = step;
    dense.args.gate_stride = 1;  // As a constant, it turns the gather into one load.
    for (; rows.first + kLanes<Real> <= end; rows.first += kLanes<Real>) dense(rows);
  }
  for (; rows.first + kLanes<Real> <= end; rows.first += kLanes<Real>) step(rows);
  rows.count = static_cast<int>(end - rows.first);
  if (rows.count) step(rows);
  if (const int64_t* const indices = step.args.round_indices) {
    for (int64_t row = begin; row < end; ++row) rows.saw_bad_value |= indices[row] < 0;
  }
  return rows.saw_bad_value ? Status::kBadValue : Status::kOk;
}

}  // namespace

template <>
Status run<kIsa>(const GateRound& args, int threads) {
  constexpr int64_t kRowsWorthAThread = 8192;
  return with_step(args, [&](const auto& step) {
    return parallel_ranges(args.rows, useful_threads(threads, args.rows, kRowsWorthAThread),
                           [&](int64_t begin, int64_t end) { return step_rows(step, begin, end); });
  });
}

}  // namespace fastexit::cpu
