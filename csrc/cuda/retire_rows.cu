#include "math/retire_rows.h"

#include "cuda/block_sum.cuh"
#include "math/scalar.h"

namespace fastexit::cuda {
namespace {

constexpr int kPartitionThreads = 512;
// One block takes about as long over this many rows as a second launch does.
constexpr int kRowsForOneBlock = 4096;
constexpr int kMoveThreads = 256;
constexpr int kArraysPerLaunch = 32;
static_assert(kPartitionBlocks <= kPartitionThreads, "a thread reads one block's count");

// A block's rows. Neighbouring blocks have neighbouring spans, so the partition is stable.
struct Span {
  int64_t begin, end;

  __device__ __forceinline__ Span(const RetireRows& args, int64_t rows_per_block)
      : begin(blockIdx.x * rows_per_block), end(smaller(begin + rows_per_block, args.rows)) {}
};

// Every thread gets the sum.
__device__ __forceinline__ int64_t shared_sum(int64_t value) {
  value = block_sum(value);
  if (threadIdx.x == 0) *shared_memory<int64_t>() = value;
  __syncthreads();
  value = *shared_memory<int64_t>();
  __syncthreads();
  return value;
}

// Returns how many of this thread's rows go on.
__device__ __forceinline__ int64_t settle_span(const RetireRows& args, Span span) {
  int64_t kept = 0;
  for (int64_t row = span.begin + threadIdx.x; row < span.end; row += blockDim.x) {
    kept += settle_row(args, row);
  }
  return kept;
}

// Packs the rows that go on, after `kept` earlier ones. Returns how many there then are.
__device__ __forceinline__ int64_t place_span(const RetireRows& args, Span span, int64_t kept) {
  int* const warp_counts = shared_memory<int>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  for (int64_t first = span.begin; first < span.end; first += blockDim.x) {
    const int64_t row = first + threadIdx.x;
    const int64_t slot = row < span.end ? surviving_slot(args, row) : -1;
    const unsigned votes = __ballot_sync(~0u, slot >= 0);
    if (lane == 0) warp_counts[warp] = __popc(votes);
    __syncthreads();
    int64_t place = kept + __popc(votes & ((1u << lane) - 1));
    for (int other = 0; other < warps; ++other) {
      if (other < warp) place += warp_counts[other];
      kept += warp_counts[other];
    }
    if (slot >= 0) place_row(args, place, row, slot);
    __syncthreads();
  }
  return kept;
}

__device__ __forceinline__ void place_fillers(const RetireRows& args, int64_t kept) {
  const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int64_t place = kept + thread; place < args.size; place += threads) {
    place_filler(args, place, kept);
  }
}

// The first barrier in `place_span` comes between the last read of a slot and the first write.
__global__ void __launch_bounds__(kPartitionThreads) partition_kernel(const RetireRows args) {
  const Span span(args, args.rows);
  settle_span(args, span);
  place_fillers(args, place_span(args, span, 0));
}

// Many blocks take two launches, since each needs the counts of all the others.
__global__ void __launch_bounds__(kPartitionThreads)
    settle_kernel(const RetireRows args, const int64_t rows_per_block) {
  const int64_t kept = block_sum(settle_span(args, Span(args, rows_per_block)));
  if (threadIdx.x == 0) args.block_counts()[blockIdx.x] = kept;
}

__global__ void __launch_bounds__(kPartitionThreads)
    place_kernel(const RetireRows args, const int64_t rows_per_block) {
  const int64_t count = threadIdx.x < gridDim.x ? args.block_counts()[threadIdx.x] : 0;
  place_span(args, Span(args, rows_per_block), shared_sum(threadIdx.x < blockIdx.x ? count : 0));
  place_fillers(args, shared_sum(count));
}

Error partition(const RetireRows& args, void* stream) {
  constexpr size_t kShared = sizeof(int64_t) * kPartitionThreads / kWarpSize;
  if (args.rows <= kRowsForOneBlock) {
    const int threads = smaller(int(args.rows / kWarpSize + 1) * kWarpSize, kPartitionThreads);
    return launch(partition_kernel, 1, threads, kShared, stream, args);
  }
  const int64_t rows_per_block =
      ceil_div<int64_t>(args.rows, kPartitionBlocks * kPartitionThreads) * kPartitionThreads;
  const auto run_blocks = [&](auto kernel) {
    return launch(kernel, ceil_div(args.rows, rows_per_block), kPartitionThreads, kShared, stream,
                  args, rows_per_block);
  };
  const Error error = run_blocks(settle_kernel);
  return error || args.size <= 0 ? error : run_blocks(place_kernel);
}

struct Move {
  RowArray array;
  int unit_bytes;  // What one thread copies.
  int64_t end_block;
};

struct Moves {
  Move items[kArraysPerLaunch];
};

template <class Unit>
__device__ __forceinline__ void copy_unit(const RetireRows& args, const RowArray& array,
                                          int64_t unit) {
  const int64_t units = array.row_bytes / sizeof(Unit), number = unit / units;
  if (number >= count_copies(args, array)) return;
  const RowCopy copy = find_copy(args, array, number);
  if (!copy.to) return;
  const int64_t offset = unit - number * units;
  reinterpret_cast<Unit*>(copy.to)[offset] =
      copy.from ? reinterpret_cast<const Unit*>(copy.from)[offset] : Unit{};
}

__global__ void __launch_bounds__(kMoveThreads)
    move_kernel(const RetireRows args, const Moves moves) {
  int k = 0;
  while (blockIdx.x >= moves.items[k].end_block) ++k;
  const RowArray array = moves.items[k].array;
  const int64_t block = blockIdx.x - (k ? moves.items[k - 1].end_block : 0);
  const int64_t unit = block * kMoveThreads + threadIdx.x;
  switch (moves.items[k].unit_bytes) {
    case 16:
      return copy_unit<uint4>(args, array, unit);
    case 8:
      return copy_unit<uint64_t>(args, array, unit);
    case 4:
      return copy_unit<uint32_t>(args, array, unit);
    case 2:
      return copy_unit<uint16_t>(args, array, unit);
    default:
      return copy_unit<uint8_t>(args, array, unit);
  }
}

// The widest access, up to 16 bytes, that every row is aligned to.
int widest_unit(const RowArray& array) {
  const auto address = [](const char* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const uintptr_t bits = address(array.live) | address(array.fresh) | address(array.kept) |
                         address(array.finished) | array.row_bytes | 16;
  return static_cast<int>(bits & (~bits + 1));
}

}  // namespace

template <>
Error run(const RetireRows& args, void* stream) {
  Error error = partition(args, stream);
  for (int first = 0; first < args.array_count && !error; first += kArraysPerLaunch) {
    Moves moves{};
    int64_t blocks = 0;
    for (int k = 0; k < kArraysPerLaunch && first + k < args.array_count; ++k) {
      const RowArray& array = args.arrays[first + k];
      const int unit_bytes = widest_unit(array);
      const int64_t units = count_copies(args, array) * (array.row_bytes / unit_bytes);
      blocks += ceil_div<int64_t>(units, kMoveThreads);
      moves.items[k] = {array, unit_bytes, blocks};
    }
    if (blocks) error = launch(move_kernel, blocks, kMoveThreads, 0, stream, args, moves);
  }
  return error;
}

}  // namespace fastexit::cuda
