// Arguments of the kernels that keep the books of the adaptive loop.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "api/types.h"

namespace fastexit {

// One tensor of the batch, as dense rows of bytes.
struct RowArray {
  const char* live;   // [rows]
  const char* fresh;  // [fresh_rows], or null when new rows start as zeros.
  char* kept;         // [size], or null when the batch is not rebuilt.
  char* finished;     // [capacity], or null when a finished row's value is not wanted.
  int64_t row_bytes;

  FASTEXIT_FIELDS(live, fresh, kept, finished, row_bytes)
};

// The most CUDA blocks that share a partition.
constexpr int kPartitionBlocks = 256;

// Copies the rows that stop to their slots among the results, and packs the others in order.
struct RetireRows {
  static constexpr const char* kName = "retire_rows";
  const uint8_t* stop;  // [rows]; null stops them all.
  // [max(rows, size)], updated in place: each row's place among the results, or -1 if it is idle.
  int64_t* slots;
  int64_t rows;
  // The rows of the next batch: those that go on, the fresh ones, and idle copies of row 0. At -1
  // the rows stay where they are, and those that stop become idle.
  int64_t size;
  int64_t fresh_rows;
  int64_t fresh_slot;  // That of the first fresh row. The others follow it.
  int64_t capacity;    // The number of results.
  int64_t* index;      // [capacity], or null: gets `round_index` for each row that stops.
  int64_t round_index;
  int64_t* scratch;        // [kPartitionBlocks + rows + size]
  const RowArray* arrays;  // In host memory, for CUDA too.
  int array_count;

  // How many rows go on in each CUDA block's part of the batch.
  FASTEXIT_INLINE int64_t* block_counts() const { return scratch; }
  // Where each row goes among the results. Negative for a row that does not.
  FASTEXIT_INLINE int64_t* targets() const { return scratch + kPartitionBlocks; }
  // Which row each row of the next batch comes from. Fresh rows are numbered after the live ones.
  FASTEXIT_INLINE int64_t* sources() const { return targets() + rows; }

  int64_t bytes() const {
    int64_t row_bytes = 0;
    for (int k = 0; k < array_count; ++k) row_bytes += arrays[k].row_bytes;
    return rows * row_bytes;
  }
  int64_t elements() const { return rows + bytes() / 16; }

  // These checks are here because in Python they would take longer than the moves.
  template <class Host>
  void prepare(Host& host) {
    check_apart();
    if (!host.on_cuda) check_slots();
    host.reserve(scratch, (kPartitionBlocks + rows + std::max<int64_t>(size, 0)) * sizeof(int64_t));
  }

  void check_slots() const {
    const int64_t last = *std::max_element(slots, slots + rows);
    if (last < capacity) return;
    throw std::invalid_argument("slots must be below the " + std::to_string(capacity) +
                                " rows of finished, got " + std::to_string(last));
  }

  // Those that are only read may overlap each other.
  void check_apart() const {
    std::vector<std::tuple<uintptr_t, int64_t, bool>> spans;
    spans.reserve(3 + 3 * array_count);
    const auto add = [&](const void* data, int64_t bytes, bool is_written) {
      if (data && bytes) spans.emplace_back(reinterpret_cast<uintptr_t>(data), bytes, is_written);
    };
    add(stop, rows, false);
    add(slots, std::max(rows, size) * sizeof(int64_t), true);
    add(index, capacity * sizeof(int64_t), true);
    for (const RowArray* array = arrays; array != arrays + array_count; ++array) {
      add(array->live, rows * array->row_bytes, false);
      add(array->fresh, fresh_rows * array->row_bytes, false);
      add(array->finished, capacity * array->row_bytes, true);
    }
    std::sort(spans.begin(), spans.end());
    uintptr_t any_end = 0, written_end = 0;
    for (const auto& [start, bytes, is_written] : spans) {
      if (start < (is_written ? any_end : written_end)) {
        throw std::invalid_argument(
            "finished, slots and index must share no memory with another argument");
      }
      any_end = std::max<uintptr_t>(any_end, start + bytes);
      if (is_written) written_end = start + bytes;
    }
  }

  FASTEXIT_FIELDS(stop, slots, rows, size, fresh_rows, fresh_slot, capacity, index, round_index,
                  arrays, array_count)
};

using RetireRowsKernels = KernelList<RetireRows>;

}  // namespace fastexit
