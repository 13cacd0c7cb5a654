// Threads and their scratch memory.
#pragma once

#include <cstdlib>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "api/backends.h"
#include "api/types.h"

namespace fastexit::cpu {
namespace {

// Aligned to a cache line. `data` is null when memory has run out.
struct Scratch {
  void* const data;

  explicit Scratch(size_t bytes) : data(aligned_alloc(64, ceil_div<size_t>(bytes, 64) * 64)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
};

// How many threads are worth waking, when each should get at least `grain` of the work.
inline int useful_threads(int threads, int64_t work, int64_t grain) {
  return work / grain >= threads ? threads : work < grain ? 1 : static_cast<int>(work / grain);
}

// Calls `work(begin, end)` once a thread, on consecutive parts of [0, count).
template <class Work>
Status parallel_ranges(int64_t count, [[maybe_unused]] int threads, Work work) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    int worst = 0;
#pragma omp parallel num_threads(threads) reduction(max : worst)
    {
      const int64_t parts = omp_get_num_threads(), part = omp_get_thread_num();
      const int64_t begin = count * part / parts, end = count * (part + 1) / parts;
      if (begin < end) worst = static_cast<int>(work(begin, end));
    }
    return static_cast<Status>(worst);
  }
#endif
  return work(0, count);
}

}  // namespace
}  // namespace fastexit::cpu
