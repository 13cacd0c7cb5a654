#include "math/retire_rows.h"

#include <cstring>

#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace fastexit::cpu {
namespace {

constexpr int64_t kBytesPerThread = 128 * 1024;

// A size known at compile time turns memcpy into one move. Zero stands for any other size.
template <int kBytes>
void copy_rows(const RetireRows args, const RowArray array, int64_t begin, int64_t end) {
  for (int64_t k = begin; k < end; ++k) {
    const RowCopy copy = find_copy(args, array, k);
    if (!copy.to) continue;
    const size_t bytes = kBytes ? kBytes : array.row_bytes;
    copy.from ? memcpy(copy.to, copy.from, bytes) : memset(copy.to, 0, bytes);
  }
}

void move_array(const RetireRows& args, const RowArray& array, int threads) {
  const auto copy = array.row_bytes == 4   ? copy_rows<4>
                    : array.row_bytes == 8 ? copy_rows<8>
                                           : copy_rows<0>;
  const int64_t kept = array.kept ? args.size : 0, others = count_copies(args, array) - kept;
  threads = useful_threads(threads, args.rows * array.row_bytes, kBytesPerThread);
  // Each thread takes its share of both kinds, since most copies of the second kind are empty.
  parallel_ranges(threads, threads, [&](int64_t begin, int64_t end) {
    copy(args, array, kept * begin / threads, kept * end / threads);
    copy(args, array, kept + others * begin / threads, kept + others * end / threads);
    return Status::kOk;
  });
}

}  // namespace

template <>
Status run<kIsa>(const RetireRows& args, int threads) {
  int64_t kept = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    if (settle_row(args, row)) place_row(args, kept++, row, surviving_slot(args, row));
  }
  for (int64_t place = kept; place < args.size; ++place) place_filler(args, place, kept);
  for (int k = 0; k < args.array_count; ++k) {
    if (args.arrays[k].row_bytes) move_array(args, args.arrays[k], threads);
  }
  return args.size >= 0 && kept + args.fresh_rows > args.size ? Status::kBadValue : Status::kOk;
}

}  // namespace fastexit::cpu
