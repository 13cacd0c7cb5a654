// Brings a list of states to the device through kernel parameters alone.
//
// A copy from host memory would wait for the device, and a CUDA graph would replay it from a buffer
// that is long gone.
#pragma once

#include "api/states.h"
#include "cuda/launch.cuh"

namespace fastexit::cuda {

struct ShortList {
  Rows items[kShortList];

  static ShortList of(const Rows* list, int count) {
    ShortList copy{};
    memcpy(copy.items, list, count * sizeof(Rows));
    return copy;
  }
};

static __global__ void copy_list_kernel(const __grid_constant__ ShortList from, int count,
                                        Rows* to) {
  if (static_cast<int>(threadIdx.x) < count) to[threadIdx.x] = from.items[threadIdx.x];
}

// A kernel must take this as a __grid_constant__, or each thread would copy it to index it.
struct DeviceStates {
  States states;
  bool is_short_list;
  ShortList short_list;

  template <class Stored>
  __device__ __forceinline__ Stored* at(int round, const RowIndex& row) const {
    return is_short_list ? short_list.items[round].at<Stored>(row) : states.at<Stored>(round, row);
  }

  Error upload(const States& source, int rounds, void* stream) {
    states = source;
    is_short_list = source.list && rounds <= kShortList;
    if (is_short_list) {
      short_list = ShortList::of(source.list, rounds);
    } else if (source.list) {
      states.list = source.device_list;
      for (int first = 0; first < rounds; first += kShortList) {
        const int count = smaller(rounds - first, kShortList);
        const Error error =
            launch(copy_list_kernel, 1, kShortList, 0, stream,
                   ShortList::of(source.list + first, count), count, source.device_list + first);
        if (error) return error;
      }
    }
    return nullptr;
  }
};

}  // namespace fastexit::cuda
