// A task is a run of rows on one line of the table, with a span of key heads. It walks the line in
// blocks of one token a lane, and all of its queries use a block while that is in the first-level
// cache. Blocks start at fixed positions, so a row's arithmetic is the same in any task.
#include <algorithm>
#include <atomic>

#include "api/decode.h"
#include "cpu/decode_sums.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

// More would push the queries out of the first-level cache.
constexpr int64_t kQueriesOfATask = 32;

struct Task {
  int64_t row, rows, head, heads;
  int64_t block, blocks;  // All that any of its rows sees.
};

template <class Stored>
struct Attention {
  using Real = RealFor<Stored>;
  using V = Vector<Real>;
  static constexpr int kBlock = kLanes<Real>;
  static constexpr Real kHidden = -Limits<Real>::kInfinity;

  // Where a row finds a block's keys or values. A hidden token points at zeros, not at garbage.
  struct Block {
    const Stored* tokens[kBlock];
    Real visible[kBlock];
  };

  const CachedAttention args;
  const Stored* const zeros;
  const int64_t most_rows = std::max<int64_t>(kQueriesOfATask / args.group, 1);
  const int64_t head_size = ceil_div<int64_t>(std::max(args.dim, args.value_dim), kBlock) * kBlock;

  template <class Visit>
  static FASTEXIT_INLINE void along(int64_t dim, Visit visit) {
    each_stretch<Real, 2, Interleaved>(0, dim, visit);
  }

  // Returns whether the row sees any of the block.
  bool find(Block& found, int64_t row, int64_t block, const void* pool, int64_t dim) const {
    const int32_t* line = args.table + args.lines[row] * args.line_stride;
    const int64_t first = args.first_position(row), last = args.positions[row];
    bool sees_any = false;
    for (int k = 0; k < kBlock; ++k) {
      const int64_t at = block * kBlock + k, slot = first <= at && at <= last ? line[at] : -1;
      found.tokens[k] =
          slot < 0 ? zeros : static_cast<const Stored*>(pool) + slot * args.kv_heads * dim;
      found.visible[k] = slot >= 0;
      sees_any |= slot >= 0;
    }
    return sees_any;
  }

  // Calls `visit(block, offset of the head, query, number of the block)`, a block ahead of the
  // reads. The task's queries are numbered by row, head and place in the group.
  template <class Visit>
  FASTEXIT_INLINE void walk(const Task& task, const void* pool, int64_t dim, Visit visit) const {
    for (int64_t block = 0; block < task.blocks; ++block) {
      Block ahead, own;
      bool fetches = find(ahead, task.row + task.rows - 1, task.block + block + 1, pool, dim);
      for (int64_t row = 0; row < task.rows; ++row) {
        if (!find(own, task.row + row, task.block + block, pool, dim)) continue;
        for (int64_t head = 0; head < task.heads; ++head) {
          const int64_t offset = (task.head + head) * dim;
          for (int k = 0; fetches && k < kBlock; ++k) {
            for (int64_t at = 0; at < dim; at += 64 / sizeof(Stored))
              __builtin_prefetch(ahead.tokens[k] + offset + at, 0, 2);
          }
          for (int64_t q = 0; q < args.group; ++q)
            visit(own, offset, (row * task.heads + head) * args.group + q, block);
        }
        fetches = false;
      }
    }
  }

  FASTEXIT_INLINE V score(const Block& block, int64_t offset, const Real* query) const {
    V sums[kBlock];
#pragma GCC unroll 16
    for (int k = 0; k < kBlock; ++k) sums[k] = Real(0);
    along(args.dim, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      const auto part = stretch.load(query);
      stretch.start += offset;
#pragma GCC unroll 16
      for (int k = 0; k < kBlock; ++k)
        sums[k] = add_products(stretch.load(block.tokens[k]), part, sums[k]);
    });
    return select(V::load(block.visible) > Real(0), sums_of_lanes(sums) * Real(args.scale),
                  V(kHidden));
  }

  static void softmax(V* scores, int64_t blocks) {
    V top = -Limits<Real>::kMax, total = Real(0);
    for (int64_t k = 0; k < blocks; ++k) top = larger(scores[k], top);
    top = largest_lane(top);
    for (int64_t k = 0; k < blocks; ++k) {
      const V gap = scores[k] - top;
      // Subnormal arithmetic is slow, and so small a weight changes no sum.
      const V weight = exp_nonpositive(larger(gap, V(Real(-64))));
      scores[k] = select(gap == gap, select(gap > Real(-64), weight, V(Real(0))), gap);
      total = total + scores[k];
    }
    const Real sum = sum_of_lanes(total), factor = sum == 0 ? 0 : 1 / sum;
    for (int64_t k = 0; k < blocks; ++k) scores[k] = scores[k] * factor;
  }

  FASTEXIT_INLINE void mix(const Block& block, int64_t offset, V weights, Real* sums) const {
    along(args.value_dim, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      auto sum = stretch.load(sums);
      auto in_token = stretch;
      in_token.start += offset;
#pragma GCC unroll 16
      for (int k = 0; k < kBlock; ++k)
        sum = multiply_add(in_token.load(block.tokens[k]), decltype(sum)(weights.raw[k]), sum);
      stretch.store(sums, sum);
    });
  }

  Status attend(const Task& task) const {
    const int64_t per_row = task.heads * args.group, queries = task.rows * per_row;
    const Scratch scratch(queries * (task.blocks * kBlock + head_size) * sizeof(Real));
    if (!scratch.data) return Status::kOutOfMemory;
    V* const scores = static_cast<V*>(scratch.data);
    Real* const heads = reinterpret_cast<Real*>(scores + queries * task.blocks);
    const auto place = [&](int64_t q) {
      return ((task.row + q / per_row) * args.kv_heads + task.head) * args.group + q % per_row;
    };
    // `heads` holds the queries, and then the results.
    for (int64_t q = 0; q < queries; ++q) {
      const Stored* from = static_cast<const Stored*>(args.query) + place(q) * args.dim;
      along(args.dim, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
        stretch.store(heads + q * head_size, stretch.load(from));
      });
    }
    std::fill_n(scores, queries * task.blocks, V(kHidden));
    walk(task, args.keys, args.dim,
         [&](const Block& block, int64_t offset, int64_t q, int64_t k) FASTEXIT_INLINE_LAMBDA {
           scores[q * task.blocks + k] = score(block, offset, heads + q * head_size);
         });
    for (int64_t q = 0; q < queries; ++q) softmax(scores + q * task.blocks, task.blocks);
    std::fill_n(heads, queries * head_size, Real(0));
    walk(task, args.values, args.value_dim,
         [&](const Block& block, int64_t offset, int64_t q, int64_t k) FASTEXIT_INLINE_LAMBDA {
           mix(block, offset, scores[q * task.blocks + k], heads + q * head_size);
         });
    for (int64_t q = 0; q < queries; ++q) {
      Stored* to = static_cast<Stored*>(args.output) + place(q) * args.value_dim;
      along(args.value_dim, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
        stretch.store(to, stretch.load(heads + q * head_size));
      });
    }
    return Status::kOk;
  }

  // The run that starts at `row`, without its heads.
  Task run_at(int64_t row) const {
    int64_t rows = 0, first = args.capacity, end = 0;
    for (; rows < std::min(most_rows, args.rows - row); ++rows) {
      if (args.lines[row + rows] != args.lines[row]) break;
      first = std::min(first, args.first_position(row + rows));
      end = std::max(end, args.positions[row + rows] + 1);
    }
    return {row, rows, 0, 0, first / kBlock, ceil_div<int64_t>(end, kBlock) - first / kBlock};
  }

  void store(const void* from, void* pool, int64_t dim) const {
    const int64_t size = args.kv_heads * dim;
    for (int64_t row = 0; row < args.rows; ++row) {
      if (args.slots[row] < 0) continue;
      memmove(static_cast<Stored*>(pool) + args.slots[row] * size,
              static_cast<const Stored*>(from) + row * size, size * sizeof(Stored));
    }
  }

  Status run(int threads, int64_t tokens_read) const {
    store(args.key, args.keys, args.dim);
    store(args.value, args.values, args.value_dim);
    constexpr int64_t kElementsWorthAThread = 16384;
    threads = useful_threads(threads, tokens_read * args.kv_heads * args.group * args.dim,
                             kElementsWorthAThread);
    // Memory serves a token's heads half again as fast together, so they are split only to give
    // every thread some work.
    int64_t runs = 1;
    for (int64_t row = 1; row < args.rows; ++row) runs += args.lines[row] != args.lines[row - 1];
    const int64_t parts = ceil_div<int64_t>(threads, runs);
    // Lines differ in length, so each thread lists the tasks and takes the next that is free.
    std::atomic<int64_t> next{0};
    return parallel_ranges(threads, threads, [&](int64_t, int64_t) {
      int64_t number = 0, claimed = next++;
      for (Task task{}; task.row + task.rows < args.rows;) {
        task = run_at(task.row + task.rows);
        const int64_t span =
            std::min(most_rows / task.rows, ceil_div<int64_t>(args.kv_heads, parts));
        for (; task.head < args.kv_heads; task.head += span) {
          if (number++ != claimed) continue;
          task.heads = std::min(span, args.kv_heads - task.head);
          if (const Status status = attend(task); status != Status::kOk) return status;
          claimed = next++;
        }
      }
      return Status::kOk;
    });
  }
};

// Negative if an index is out of range.
int64_t count_tokens_read(const CachedAttention& args) {
  int64_t count = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    const int64_t line = args.lines[row], last = args.positions[row];
    if (args.slots[row] >= args.slot_count || line < 0 || line >= args.line_count) return -1;
    if (last >= args.capacity) return -1;
    int32_t top = -1;
    const int64_t first = args.first_position(row);
    for (int64_t at = first; at <= last; ++at)
      top = std::max(top, args.table[line * args.line_stride + at]);
    if (top >= args.slot_count) return -1;
    count += std::max<int64_t>(last + 1 - first, 0);
  }
  return count;
}

}  // namespace

template <>
Status run<kIsa>(const CachedAttention& args, int threads) {
  const int64_t tokens_read = count_tokens_read(args);
  if (tokens_read < 0) return Status::kBadValue;
  return with_any_storage(args.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const size_t bytes = args.kv_heads * std::max(args.dim, args.value_dim) * sizeof(Stored);
    const Scratch zeros(bytes);
    if (!zeros.data) return Status::kOutOfMemory;
    memset(zeros.data, 0, bytes);
    return Attention<Stored>{args, static_cast<Stored*>(zeros.data)}.run(threads, tokens_read);
  });
}

}  // namespace fastexit::cpu
