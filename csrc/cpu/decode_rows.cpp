// Each of these takes torch several calls, and after a matmul every call starts with cold caches.
#include <cmath>

#include "api/decode.h"
#include "cpu/parallel.h"
#include "cpu/row_vectors.h"
#include "cpu/vector_math.h"

namespace fastexit::cpu {
namespace {

template <class Real, class Visit>
FASTEXIT_INLINE void along(int64_t width, Visit visit) {
  each_stretch<Real, 2, Interleaved>(0, width, visit);
}

template <class Stored, class Real = RealFor<Stored>>
void rms_norm(const Stored* input, const Stored* weight, Stored* output, int64_t width, Real eps) {
  Vector<Real> squares = Real(0);
  along<Real>(width, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    const auto x = stretch.load(input);
    squares = squares + sum_of_vectors(x * x);
  });
  const Real factor = 1 / std::sqrt(sum_of_lanes(squares) / width + eps);
  along<Real>(width, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    stretch.store(output, stretch.load(input) * factor * stretch.load(weight));
  });
}

template <class Stored>
void rotate(const Stored* input, const Stored* cos, const Stored* sin, Stored* output,
            int64_t half) {
  for (const int64_t own : {int64_t{0}, half}) {
    along<RealFor<Stored>>(half, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      stretch.store(output + own, stretch.load(input + own) * stretch.load(cos + own) +
                                      stretch.load(input + half - own) * stretch.load(sin + own));
    });
  }
}

template <class Stored, class Real = RealFor<Stored>>
void swiglu(const Stored* gate, const Stored* up, Stored* output, int64_t width) {
  along<Real>(width, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
    const auto x = stretch.load(gate), small = exp_nonpositive(-magnitude(x));
    stretch.store(output, select(x < Real(0), x * small, x) / (small + Real(1)) * stretch.load(up));
  });
}

template <class Stored>
void apply(const DecodeRows& args, int64_t row) {
  const int64_t width = args.width, at = row * width;
  const Stored* input = static_cast<const Stored*>(args.input) + at;
  const Stored* first = static_cast<const Stored*>(args.first);
  Stored* output = static_cast<Stored*>(args.output) + at;
  if (args.function == RowFunction::kRmsNorm) {
    rms_norm(input, first, output, width, RealFor<Stored>(args.eps));
  } else if (args.function == RowFunction::kSwiglu) {
    swiglu(input, first + at, output, width);
  } else {
    const int64_t token = row / args.heads * width;
    rotate(input, first + token, static_cast<const Stored*>(args.second) + token, output,
           width / 2);
  }
}

}  // namespace

template <>
Status run<kIsa>(const DecodeRows& args, int threads) {
  constexpr int64_t kElementsWorthAThread = 32768;
  return with_any_storage(args.dtype, [&](auto stored) {
    return parallel_ranges(args.rows,
                           useful_threads(threads, args.elements(), kElementsWorthAThread),
                           [&](int64_t begin, int64_t end) {
                             for (int64_t row = begin; row < end; ++row)
                               apply<decltype(stored)>(args, row);
                             return Status::kOk;
                           });
  });
}

}  // namespace fastexit::cpu
