// Reduces each pair of rows to a few numbers.
//
// Rows are summed in segments of a fixed length, which are merged in order. So a row gets the same
// bits whether one thread takes it whole or several share it.
#pragma once

#include "api/signals.h"
#include "cpu/parallel.h"
#include "math/storage.h"

namespace fastexit::cpu {
namespace {

constexpr int64_t kSegmentLength = 16384;

// `summarize(current, previous, begin, end)` returns a summary, which has `merge` and `write`.
template <class Stored, class Args, class Summary>
Status reduce_rows(const Args& args, int threads,
                   Summary (*summarize)(const Stored*, const Stored*, int64_t, int64_t)) {
  const RowShape& shape = args.rows.shape;
  const int64_t segments = ceil_div(shape.length, kSegmentLength);

  const auto compute = [&](int64_t row, int64_t segment) {
    const RowIndex index = shape.locate(row);
    const Rows &current = args.rows.current, &previous = args.rows.previous;
    const int64_t begin = segment * kSegmentLength;
    return summarize(current.at<Stored>(index), previous.at<Stored>(index), begin,
                     smaller(begin + kSegmentLength, shape.length));
  };
  const auto write_rows = [&](int64_t begin, int64_t end, auto get) {
    for (int64_t row = begin; row < end; ++row) {
      Summary summary = get(row, 0);
      for (int64_t segment = 1; segment < segments; ++segment) summary.merge(get(row, segment));
      summary.template write<RealFor<Stored>>(args, row);
    }
    return Status::kOk;
  };

  if (threads == 1 || segments == 1 || shape.rows >= 16 * threads) {
    return parallel_ranges(shape.rows, threads, [&](int64_t begin, int64_t end) {
      return write_rows(begin, end, compute);
    });
  }
  const Scratch scratch(sizeof(Summary) * shape.rows * segments);
  if (!scratch.data) return Status::kOutOfMemory;
  auto* const summaries = static_cast<Summary*>(scratch.data);
  parallel_ranges(shape.rows * segments, threads, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) summaries[k] = compute(k / segments, k % segments);
    return Status::kOk;
  });
  return write_rows(0, shape.rows, [&](int64_t row, int64_t segment) {
    return summaries[row * segments + segment];
  });
}

}  // namespace
}  // namespace fastexit::cpu
