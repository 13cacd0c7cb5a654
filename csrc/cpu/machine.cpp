#include "cpu/machine.h"

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastexit::cpu {

Isa best_instruction_set() {
#ifdef FASTEXIT_X86_VARIANTS
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kBaseline;
}

bool has_bfloat16_products() {
#ifdef FASTEXIT_X86_VARIANTS
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool is_amd() {
#ifdef FASTEXIT_X86_VARIANTS
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  // Only advice: where the system declines it, small pages serve.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastexit::cpu
