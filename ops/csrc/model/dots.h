// Dot products of bytes, four in each lane. They are exact, so every path gives the same sums.
#pragma once

#include "numerics.h"

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// `dot_bytes` adds to each lane the products of its four weights and four inputs. Inputs lie in
// [-127, 127]. A weight is stored with `kByteOffset` added, since VNNI wants one side unsigned.
// Elsewhere the weight's sign moves to the input, which keeps the 16-bit pair sums in range.
#if defined(__AVX512VNNI__)

constexpr int kByteOffset = 128;
INLINE Ints dot_bytes(Ints weights, Ints inputs, Ints sum) {
  // Given the intrinsic, GCC 12 copies the sum to another register and back around each use.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

#elif defined(__AVX512F__)

constexpr int kByteOffset = 0;
INLINE Ints dot_bytes(Ints weights, Ints inputs, Ints sum) {
  const auto w = __m512i(weights), x = __m512i(inputs);
  const auto flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  const auto pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), flipped);
  return in_register(sum + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
}

#elif defined(__AVX2__)

constexpr int kByteOffset = 0;
INLINE Ints dot_bytes(Ints weights, Ints inputs, Ints sum) {
  const auto w = __m256i(weights), x = __m256i(inputs);
  const auto pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
  return in_register(sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
}

#else

constexpr int kByteOffset = 0;
INLINE Ints dot_bytes(Ints weights, Ints inputs, Ints sum) {
  const auto w = Shorts(weights), x = Shorts(inputs);
  const auto low = [](Shorts bytes) { return ((bytes & 0xff) ^ 0x80) - 0x80; };
  const auto pairs = Ints(low(w) * low(x) + (w >> 8) * (x >> 8));
  return sum + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

#endif

// Without VNNI, products of small unsigned levels are summed in 16 bits for as long as they fit.
#if defined(__AVX512F__)

INLINE Shorts dot_pairs(Ints levels, Ints inputs) {
  return Shorts(_mm512_maddubs_epi16(__m512i(levels), __m512i(inputs)));
}
INLINE Ints join_pairs(Shorts sums) {
  return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}

#elif defined(__AVX2__)

INLINE Shorts dot_pairs(Ints levels, Ints inputs) {
  return Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(inputs)));
}
INLINE Ints join_pairs(Shorts sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

#else

INLINE Shorts dot_pairs(Ints levels, Ints inputs) {
  const auto w = Shorts(levels), x = Shorts(inputs);
  return (w & 0xff) * (((x & 0xff) ^ 0x80) - 0x80) + (w >> 8) * (x >> 8);
}
INLINE Ints join_pairs(Shorts sums) { return (Ints(Words(sums) << 16) >> 16) + (Ints(sums) >> 16); }

#endif

// Sums the products of a run of quads. Levels of under 8 bits are unsigned, and others are as
// `dot_bytes` wants them.
template <int Bits>
class LevelSum {
 public:
  INLINE void start(Ints first) { sum_ = first; }

  // `place` counts this sum's quads from 0.
  INLINE void add(int place, Ints levels, Ints inputs) {
    if constexpr (!kInShorts) {
      sum_ = dot_bytes(levels, inputs, sum_);
    } else if (place % kRun) {
      pairs_ = in_register(pairs_ + dot_pairs(levels, inputs));
    } else {
      if (place) sum_ = total();
      pairs_ = dot_pairs(levels, inputs);
    }
  }

  INLINE Ints total() const { return kInShorts ? sum_ + join_pairs(pairs_) : sum_; }

 private:
  static constexpr bool kInShorts = Bits < 8 && kByteOffset == 0;
  static constexpr int kRun = kInShorts ? 128 >> Bits : 1;
  Ints sum_ = {};
  Shorts pairs_ = {};
};

// An integer sum that started from `kRounderBits` reads as the float `kRounder + sum`, so one
// fused multiply-add both converts and scales it. The scale may have 22 significant bits.
INLINE Floats scale_sum(Ints sum, Floats scale) {
  if constexpr (!kFusedMadd) return (Floats(sum) - kRounder) * scale;
  return madd(Floats(sum), scale, scale * -kRounder);
}
