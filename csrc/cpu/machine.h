// What the processor and the operating system offer.
#pragma once

#include <cstddef>

#include "api/backends.h"

namespace fastexit::cpu {

// The widest instruction set that is both built and usable here.
Isa best_instruction_set();

// Whether this is an x86 processor that multiplies bfloat16 without widening it.
bool has_bfloat16_products();

bool is_amd();

// Asks for a buffer that has not been written yet to be backed by huge pages. Faulting a large
// output in 4 KiB at a time takes several times longer than computing it.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace fastexit::cpu
