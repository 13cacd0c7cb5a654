// What becomes of one row of the adaptive loop's batch.
#pragma once

#include "api/retire_rows.h"

namespace fastexit {

// The slot of a row that goes on, and a negative number for any other, once it is settled.
FASTEXIT_INLINE int64_t surviving_slot(const RetireRows& args, int64_t row) {
  return -2 - args.targets()[row];
}

// Records a row that stops, and returns whether the row goes on. Such a row's slot is kept in its
// target, since placing another row may overwrite it in `slots`.
FASTEXIT_INLINE bool settle_row(const RetireRows& args, int64_t row) {
  const int64_t slot = args.slots[row];
  const bool is_live = slot >= 0 && slot < args.capacity;
  const bool stops = is_live && (!args.stop || args.stop[row]);
  args.targets()[row] = stops ? slot : is_live ? -2 - slot : -1;
  if (stops && args.index) args.index[slot] = args.round_index;
  if (stops && args.size < 0) args.slots[row] = -1;
  return is_live && !stops;
}

FASTEXIT_INLINE void place_row(const RetireRows& args, int64_t place, int64_t row, int64_t slot) {
  if (place >= args.size) return;
  args.sources()[place] = row;
  args.slots[place] = slot;
}

// Fills a place after those of the `kept` rows that go on.
FASTEXIT_INLINE void place_filler(const RetireRows& args, int64_t place, int64_t kept) {
  const int64_t fresh = place - kept;
  if (fresh < args.fresh_rows)
    return place_row(args, place, args.rows + fresh, args.fresh_slot + fresh);
  place_row(args, place, 0, -1);
}

struct RowCopy {
  const char* from;  // Null for zeros.
  char* to;          // Null when there is nothing to copy.
};

// An array's copies are numbered: first the rows of the next batch, then those that may stop.
FASTEXIT_INLINE int64_t count_copies(const RetireRows& args, const RowArray& array) {
  return (array.kept ? args.size : 0) + (array.finished ? args.rows : 0);
}

FASTEXIT_INLINE RowCopy find_copy(const RetireRows& args, const RowArray& array, int64_t copy) {
  const int64_t row = copy - (array.kept ? args.size : 0), bytes = array.row_bytes;
  if (row < 0) {
    const int64_t source = args.sources()[copy];
    char* const to = array.kept + copy * bytes;
    if (source < args.rows) return {array.live + source * bytes, to};
    return {array.fresh ? array.fresh + (source - args.rows) * bytes : nullptr, to};
  }
  const int64_t target = args.targets()[row];
  return {array.live + row * bytes, target < 0 ? nullptr : array.finished + target * bytes};
}

}  // namespace fastexit
