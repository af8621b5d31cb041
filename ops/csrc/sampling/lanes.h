// What sampling adds to the model kernels' vectors: work across lanes, and wide products.
#pragma once

#include <array>
#include <limits>

#include "model/runtime.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));

INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Lane `i` of the result is lane `numbers[i]` of `a` and `b` laid end to end.
template <class Vector>
INLINE Vector pick_lanes(Vector a, Vector b, Ints numbers) {
#if defined(__clang__)
  Vector picked = a;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    picked[lane] = numbers[lane] < kLanes ? a[numbers[lane]] : b[numbers[lane] - kLanes];
  }
  return picked;
#else
  return __builtin_shuffle(a, b, numbers);
#endif
}

// `at_least` has a bit for each lane where `a >= b`. `append` stores the marked lanes side by side
// and returns their end; it may write a whole vector. `multiply_low` widens each pair's low word.
#if defined(__AVX512F__)

INLINE unsigned at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE float* append(float* to, Floats values, unsigned marks) {
  store(to, _mm512_mask_compress_ps(values, marks, values));
  return to + __builtin_popcount(marks);
}
INLINE Pairs multiply_low(Pairs a, uint32_t b) {
  return Pairs(_mm512_maskz_mul_epu32(-1, __m512i(a), _mm512_set1_epi64(b)));
}

#elif defined(__AVX2__)

// For each set of marks, the marked lanes' numbers, four bits each.
constexpr auto kMarkedLanes = [] {
  std::array<uint32_t, 1 << kLanes> table{};
  for (unsigned marks = 0; marks < table.size(); ++marks) {
    for (int lane = kLanes - 1; lane >= 0; --lane) {
      if (marks >> lane & 1) table[marks] = table[marks] << 4 | lane;
    }
  }
  return table;
}();

INLINE unsigned at_least(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a >= b)); }
INLINE float* append(float* to, Floats values, unsigned marks) {
  const Words lanes = (Words{} + kMarkedLanes[marks]) >> Words(lane_numbers() * 4);
  store(to, _mm256_permutevar8x32_ps(values, __m256i(lanes)));
  return to + __builtin_popcount(marks);
}
INLINE Pairs multiply_low(Pairs a, uint32_t b) {
  return Pairs(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
}

#else

INLINE unsigned at_least(Floats a, Floats b) {
  const Ints bits = (a >= b) & (1 << lane_numbers());
  return bits[0] | bits[1] | bits[2] | bits[3];
}
INLINE float* append(float* to, Floats values, unsigned marks) {
  UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    *to = values[lane];
    to += marks >> lane & 1;
  }
  return to;
}
INLINE Pairs multiply_low(Pairs a, uint32_t b) { return (a & 0xffffffff) * b; }

#endif

// Calls `body(lane)` for each marked lane, in order.
template <class Body>
INLINE void for_marked(unsigned marks, Body body) {
  for (; marks; marks &= marks - 1) body(__builtin_ctz(marks));
}

// Lane `i` of the result is the largest lane of `vectors[i]`.
template <int Count = kLanes>
INLINE Floats largest_of_each(const Floats* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Floats a = largest_of_each<Count / 2>(vectors);
    const Floats b = largest_of_each<Count / 2>(vectors + Count / 2);
    const Ints even = lane_numbers() * 2;
    return larger(pick_lanes(a, b, even), pick_lanes(a, b, even + 1));
  }
}

// A long sum of non-negative terms, with the same bits at every vector width. Short runs are added
// in float and their sums in double, so that a large term does not swallow the small ones after it.
class Sum {
 public:
  // Adds `Size` terms; `term(i)` is the vector of those from `i` on.
  template <int Size, class Term>
  INLINE void add(Term term) {
    UNROLL for (int v = 0; v < Size / kLanes; ++v) run_[v % kVectors] += term(v * kLanes);
    if ((length_ += Size) >= kRunLength) end_run();
  }

  INLINE double total() {
    end_run();
    return total_;
  }

  // A lower bound that costs nothing.
  double so_far() const { return total_; }

 private:
  static constexpr int kVectors = kSumParts / kLanes, kRunLength = 1024;

  INLINE void end_run() {
    total_ += ordered_sum(0, kSumParts, [&](int64_t i) { return run_[i / kLanes]; });
    UNROLL for (Floats& part : run_) part = Floats{};
    length_ = 0;
  }

  Floats run_[kVectors] = {};
  int length_ = 0;
  double total_ = 0;
};
