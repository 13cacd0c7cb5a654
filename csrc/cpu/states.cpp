// Mixing and selecting hidden states. Each pass reads and writes every byte at most once.
#include "math/states.h"
#include "cpu/parallel.h"
#include "cpu/row_vectors.h"

namespace fastexit::cpu {
namespace {

// Rows are cut into parts of this size, so that a few long ones still use every thread, and so that
// a part of the gradient stays in the L1 cache for all rounds.
constexpr int kPartBytes = 8 * kStatePartBytes;
constexpr int64_t kElementsWorthAThread = 65536;

// A plain store first reads the line that it replaces. A streamed one does not, but leaves nothing
// in the cache for the next op. With a 32 MiB cache, the two break even for that op at this size.
constexpr int64_t kBytesWorthStreaming = 16 << 20;

using Line = Pack<char, kVectorBytes>;

bool may_stream(const void* to, int64_t output_bytes) {
  return output_bytes >= kBytesWorthStreaming && reinterpret_cast<uintptr_t>(to) % 64 == 0;
}

FASTEXIT_INLINE void stream(void* to, Line line) {
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(line));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(line));
#elif defined(__SSE2__)
  _mm_stream_si128(static_cast<__m128i*>(to), __m128i(line));
#else
  store_unaligned(to, line);
#endif
}

// Other threads see streamed stores only after this.
void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Streams a bundle. The few elements after a row's last bundle are stored as usual.
template <class Stretch, class Stored, class V>
FASTEXIT_INLINE void stream(Stretch stretch, Stored* row, const V& value) {
  if constexpr (std::is_same_v<Stretch, Interleaved<V>>) {
    Stored values[V::kWidth];
    Stretch{0}.store(values, value);
    for (size_t k = 0; k < V::kWidth; k += kVectorBytes / sizeof(Stored)) {
      stream(row + stretch.start + k, load_unaligned<Line>(values + k));
    }
  } else {
    stretch.store(row, value);
  }
}

struct Part {
  int64_t number, row;
  RowIndex index;
  int64_t begin, end;
};

struct Parts {
  RowShape shape;
  int64_t length = kPartBytes / shape.item_bytes(), per_row = ceil_div(shape.length, length);

  FASTEXIT_INLINE Part operator[](int64_t number) const {
    const int64_t row = per_row == 1 ? number : number / per_row;
    const int64_t begin = (number - row * per_row) * length;
    return {number, row, shape.locate(row), begin, smaller(begin + length, shape.length)};
  }

  template <class Work>
  Status share(int threads, int64_t elements, Work work) const {
    return parallel_ranges(shape.rows * per_row,
                           useful_threads(threads, elements, kElementsWorthAThread), work);
  }
};

template <class Stored>
struct Term {
  const Stored* state;
  RealFor<Stored> coefficient;
};

// Lists the rounds that a part reads, each from the part's first element, and returns their number.
template <class Stored>
int list_terms(const MixForward& args, const Part& part, Term<Stored>* terms) {
  using Real = RealFor<Stored>;
  int count = 0;
  each_coefficient<Real>(args.mix, part.row, [&](int round, Real coefficient) {
    terms[count] = {args.states.at<Stored>(round, part.index) + part.begin, coefficient};
    count += coefficient != 0;
  });
  return count;
}

// The processor cannot foresee which rounds come next, and its own prefetching stops at each page.
// So the next part's terms are fetched while this one's are summed.
template <class Stored>
Status mix_parts(const MixForward& args, const Parts& parts, int64_t begin, int64_t end) {
  using Real = RealFor<Stored>;
  const Scratch scratch(2 * sizeof(Term<Stored>) * args.mix.rounds);
  if (!scratch.data) return Status::kOutOfMemory;
  auto *terms = static_cast<Term<Stored>*>(scratch.data), *next_terms = terms + args.mix.rounds;

  int count = list_terms(args, parts[begin], terms);
  for (int64_t number = begin; number < end; ++number) {
    const Part part = parts[number];
    const int next_count = number + 1 < end ? list_terms(args, parts[number + 1], next_terms) : 0;
    const int64_t length = part.end - part.begin;
    auto* const mixed =
        static_cast<Stored*>(args.mixed) + part.row * parts.shape.length + part.begin;
    each_stretch<Real, 4, Interleaved>(0, length, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
      using V = typename decltype(stretch)::Value;
      for (int k = 0; k < next_count; ++k) stretch.prefetch(next_terms[k].state);
      stretch.prefetch(mixed, length * sizeof(Stored));
      V sum = Real(0);
      for (int k = 0; k < count; ++k) {
        sum = multiply_add(stretch.load(terms[k].state), V(terms[k].coefficient), sum);
      }
      stretch.store(mixed, sum);
    });
    std::swap(terms, next_terms);
    count = next_count;
  }
  return Status::kOk;
}

// Each round fetches what it will need of the part that comes `next`.
template <class Stored>
void differentiate_part(const MixBackward& args, const Part& part, const Part& next) {
  using Real = RealFor<Stored>;
  const int64_t bytes_on = (next.begin - part.begin) * int64_t{sizeof(Stored)};
  const Stored* const grad = args.grad_mixed.at<Stored>(part.index);
  const Stored* const next_grad = args.grad_mixed.at<Stored>(next.index);
  const bool for_weights = args.grad_weights.data, for_states = args.grad_states.present();

  each_coefficient<Real>(args.mix, part.row, [&](int round, Real coefficient) {
    const Stored* const state = args.states.at<Stored>(round, part.index);
    const Stored* const next_state = args.states.at<Stored>(round, next.index);
    Stored* const scaled = args.grad_states.at<Stored>(round, part.index);
    const Stored* const next_scaled = args.grad_states.at<Stored>(round, next.index);
    const bool streams = for_states && may_stream(scaled, args.elements() * sizeof(Stored));
    Vector<Real> dot = Real(0);
    each_stretch<Real, 4, Interleaved>(
        part.begin, part.end, [&](auto stretch) FASTEXIT_INLINE_LAMBDA {
          using V = typename decltype(stretch)::Value;
          const V slope = stretch.load(grad);
          if (round == 0) stretch.prefetch(next_grad, bytes_on);
          if (for_weights) {
            stretch.prefetch(next_state, bytes_on);
            const V values = stretch.load(state);
            dot =
                dot + sum_of_vectors(slope * (coefficient == 0 ? finite_or_zero(values) : values));
          }
          if (!for_states) return;
          const V share = coefficient == 0 ? V(0) : slope * coefficient;
          if (streams) {
            stream(stretch, scaled, share);
          } else {
            stretch.prefetch(next_scaled, bytes_on);
            stretch.store(scaled, share);
          }
        });
    if (for_weights) {
      static_cast<Real*>(args.partial_dots)[part.number * args.mix.rounds + round] =
          sum_of_lanes(dot);
    }
  });
}

template <class Real>
void finish_weight_gradient(const MixBackward& args, int64_t parts, int64_t row) {
  const int rounds = args.mix.rounds;
  const Real* const dots = static_cast<Real*>(args.partial_dots) + row * parts * rounds;
  for (int round = 0; round < rounds; ++round) {
    double sum = 0;
    for (int64_t part = 0; part < parts; ++part) sum += dots[part * rounds + round];
    cell<Real>(args.grad_weights, row, round) = sum;
  }
  if (args.mix.interpolate) chain_interpolation<Real>(args.mix, row, args.grad_weights);
}

template <class Stored>
Status mix_backward(const MixBackward& args, int threads) {
  const Parts parts{args.mix.shape};
  parts.share(threads, args.elements(), [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      differentiate_part<Stored>(args, parts[k], parts[smaller(k + 1, end - 1)]);
    }
    finish_streaming();
    return Status::kOk;
  });
  if (!args.grad_weights.data) return Status::kOk;
  const int64_t rows = parts.shape.rows, dots = rows * parts.per_row * args.mix.rounds;
  return parallel_ranges(rows, useful_threads(threads, dots, kElementsWorthAThread / 16),
                         [&](int64_t begin, int64_t end) {
                           for (int64_t row = begin; row < end; ++row) {
                             finish_weight_gradient<RealFor<Stored>>(args, parts.per_row, row);
                           }
                           return Status::kOk;
                         });
}

// One of a part's copies. A null `from` gives zeros.
struct Copy {
  char* to;
  const char* from;
};

Copy find_copy(const SelectStates& args, const Part& part, int round) {
  const int64_t offset = part.begin * args.shape.item_bytes();
  const int chosen = clamp_index(args.index[part.row], args.rounds);
  char* const selected = args.selected.at<char>(part.index) + offset;
  if (args.backward) {
    return {args.states.at<char>(round, part.index) + offset, round == chosen ? selected : nullptr};
  }
  return {selected, chosen < 0 ? nullptr : args.states.at<char>(chosen, part.index) + offset};
}

// memcpy would start each part cold, since the processor's own prefetching stops at every page.
void copy_and_prefetch(Copy copy, Copy next, size_t bytes, bool streams) {
  size_t done = 0;
  for (; done + 64 <= bytes; done += 64) {
    if (!streams) __builtin_prefetch(next.to + done, 0, 2);
    if (next.from) __builtin_prefetch(next.from + done, 0, 2);
    for (size_t k = done; k < done + 64; k += kVectorBytes) {
      const Line line = copy.from ? load_unaligned<Line>(copy.from + k) : Line{};
      streams ? stream(copy.to + k, line) : store_unaligned(copy.to + k, line);
    }
  }
  if (done == bytes) return;
  copy.from ? memcpy(copy.to + done, copy.from + done, bytes - done)
            : memset(copy.to + done, 0, bytes - done);
}

// Returns whether the index was in range.
bool select_part(const SelectStates& args, const Part& part, const Part& next) {
  for (int round = 0; round < (args.backward ? args.rounds : 1); ++round) {
    const Copy copy = find_copy(args, part, round);
    const int64_t item_bytes = args.shape.item_bytes();
    copy_and_prefetch(copy, find_copy(args, next, round), (part.end - part.begin) * item_bytes,
                      may_stream(copy.to, args.elements() * item_bytes));
  }
  return clamp_index(args.index[part.row], args.rounds) == args.index[part.row];
}

}  // namespace

template <>
Status run<kIsa>(const MixForward& args, int threads) {
  const Parts parts{args.mix.shape};
  return parts.share(threads, args.elements(), [&](int64_t begin, int64_t end) {
    return with_any_storage(parts.shape.dtype, [&](auto stored) {
      return mix_parts<decltype(stored)>(args, parts, begin, end);
    });
  });
}

template <>
Status run<kIsa>(const MixBackward& args, int threads) {
  return with_any_storage(args.mix.shape.dtype, [&](auto stored) {
    return mix_backward<decltype(stored)>(args, threads);
  });
}

template <>
Status run<kIsa>(const SelectStates& args, int threads) {
  const Parts parts{args.shape};
  return parts.share(threads, args.elements(), [&](int64_t begin, int64_t end) {
    bool in_range = true;
    for (int64_t k = begin; k < end; ++k)
      in_range &= select_part(args, parts[k], parts[smaller(k + 1, end - 1)]);
    finish_streaming();
    return in_range ? Status::kOk : Status::kBadValue;
  });
}

}  // namespace fastexit::cpu
