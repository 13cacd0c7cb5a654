// What the Lanes of both CUDA tiles share: a thread's one row of each column.
#pragma once

#include "api/types.h"

namespace fastexit::cuda {

template <class Real>
struct RowLane {
  using Value = Real;
  static constexpr bool kReportsBadValues = false;

  int64_t row;

  // Other blocks keep the memory busy while this one scans.
  FASTEXIT_INLINE void prefetch() const {}

  // Raising would take a sync with the host.
  FASTEXIT_INLINE void report_bad(bool) const {}

  template <class Read>
  FASTEXIT_INLINE Real gather(Read read) const {
    return read(row);
  }

  FASTEXIT_INLINE void write(void* column, Real value) const {
    static_cast<Real*>(column)[row] = value;
  }

  FASTEXIT_INLINE void write_index(int64_t* column, Real index) const {
    column[row] = static_cast<unsigned>(index);
  }
};

}  // namespace fastexit::cuda
