#include "math/retire_rows.h"

#include "cuda/launch.cuh"

namespace fastexit::cuda {
namespace {

constexpr int kPartitionThreads = 1024;
constexpr int kMoveThreads = 256;
constexpr int kArraysPerLaunch = 32;

// One block walks the batch, so the partition is stable and needs no pass between blocks. A slot is
// only ever written at or before the row that it was read from, with a barrier in between.
__global__ void __launch_bounds__(kPartitionThreads) partition_kernel(const RetireRows args) {
  int* const warp_counts = shared_memory<int>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = blockDim.x / kWarpSize;
  int64_t kept = 0;
  for (int64_t first = 0; first < args.rows; first += blockDim.x) {
    const int64_t row = first + threadIdx.x;
    const int64_t slot = row < args.rows ? settle_row(args, row) : -1;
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
  for (int64_t place = kept + threadIdx.x; place < args.size; place += blockDim.x) {
    place_filler(args, place, kept);
  }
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
  const int warps = args.rows >= kPartitionThreads ? kPartitionThreads / kWarpSize
                                                   : static_cast<int>(args.rows / kWarpSize) + 1;
  Error error = launch(partition_kernel, 1, warps * kWarpSize, warps * sizeof(int), stream, args);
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
