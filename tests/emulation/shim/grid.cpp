// Runs a grid one block at a time, and a block one fiber at a time.
//
// A warp runs as far as it can before the next one starts, and every other block or launch runs
// backwards. So a missing barrier reads stale shared memory, which starts out as NaN.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cuda/launch.cuh"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace fastexit::cuda {
uint4 shared_bytes[kMaxSharedBytes / sizeof(uint4)];
}

namespace emulation {
namespace {

constexpr int kMaxThreads = 1024, kWarp = 32;

enum class Wait { kNothing, kWarp, kBlock, kFinished };

struct Fiber {
  ucontext_t context;
  Wait wait;
  uint64_t value;
  alignas(16) char stack[64 * 1024];
};

Fiber fibers[kMaxThreads];
ucontext_t scheduler;
const void* scheduler_stack;
size_t scheduler_stack_size;
const std::function<void()>* body;
uint64_t warp_values[kWarp];
int block_votes;

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "CUDA emulation, block %u: %s\n", blockIdx.x, fault);
  abort();
}

void yield(Wait wait, uint64_t value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.wait = wait;
  fiber.value = value;
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(wait == Wait::kFinished ? nullptr : &saved, scheduler_stack,
                                 scheduler_stack_size);
  swapcontext(&fiber.context, &scheduler);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_size);
  (*body)();
  yield(Wait::kFinished, 0);
}

void resume(int thread) {
  Fiber& fiber = fibers[thread];
  threadIdx.x = thread;
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, fiber.stack, sizeof fiber.stack);
  swapcontext(&scheduler, &fiber.context);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void run_warp(int first, bool backwards) {
  for (;;) {
    int exchanging = 0;
    for (int k = 0; k < kWarp; ++k) {
      const int thread = first + (backwards ? kWarp - 1 - k : k);
      if (fibers[thread].wait != Wait::kFinished) resume(thread);
      exchanging += fibers[thread].wait == Wait::kWarp;
    }
    if (!exchanging) return;
    require(exchanging == kWarp, "only part of a warp reached a warp operation");
    for (int k = 0; k < kWarp; ++k) warp_values[k] = fibers[first + k].value;
  }
}

void run_block(int threads, bool backwards) {
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fibers[thread];
    fiber.wait = Wait::kNothing;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    makecontext(&fiber.context, fiber_main, 0);
  }
  for (;;) {
    for (int k = 0; k < threads; k += kWarp)
      run_warp(backwards ? threads - kWarp - k : k, backwards);
    int waiting = 0;
    block_votes = 0;
    for (int thread = 0; thread < threads; ++thread) {
      waiting += fibers[thread].wait == Wait::kBlock;
      block_votes += fibers[thread].value;
    }
    if (!waiting) return;
    require(waiting == threads, "only part of a block reached a barrier");
  }
}

}  // namespace

int block_barrier(bool vote) {
  yield(Wait::kBlock, vote);
  return block_votes;
}

const uint64_t* warp_exchange(unsigned mask, uint64_t value) {
  require(mask == 0xffffffff, "only whole-warp operations are emulated");
  yield(Wait::kWarp, value);
  return warp_values;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  using fastexit::cuda::shared_bytes;
  const unsigned threads = config.blockDim.x, blocks = config.gridDim.x;
  if (!blocks || !threads || threads > kMaxThreads || threads % kWarp ||
      config.dynamicSmemBytes > sizeof shared_bytes) {
    return cudaErrorInvalidConfiguration;
  }
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);
  static unsigned launches = 0;
  const bool backwards = ++launches % 2;
  body = &thread;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  ASAN_POISON_MEMORY_REGION(shared_bytes, sizeof shared_bytes);
  ASAN_UNPOISON_MEMORY_REGION(shared_bytes, config.dynamicSmemBytes);
  for (unsigned k = 0; k < blocks; ++k) {
    blockIdx.x = backwards ? blocks - 1 - k : k;
    memset(shared_bytes, 0xff, config.dynamicSmemBytes);
    run_block(threads, backwards != k % 2);
  }
  return cudaSuccess;
}

}  // namespace emulation
