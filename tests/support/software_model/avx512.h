// The AVX-512 instructions that the kernels name, each made of two of AVX2's. Included before
// anything else, it gives them the vectors, tiles and layouts of AVX-512 on a processor without it.
// `WITHOUT_VNNI` gives those of the path `avx512`.
#pragma once

#include <immintrin.h>

namespace software {

union Wide {
  __m512 floats;
  __m512i ints;
  __m256 float_halves[2];
  __m256i halves[2];
};

inline __m512 fmadd(const __m512& a, const __m512& b, const __m512& sum) {
  Wide x{a}, y{b}, out{sum};
  for (int h = 0; h < 2; ++h) {
    out.float_halves[h] = _mm256_fmadd_ps(x.float_halves[h], y.float_halves[h], out.float_halves[h]);
  }
  return out.floats;
}

inline __m512i join(__m256i low, __m256i high) {
  Wide out;
  out.halves[0] = low, out.halves[1] = high;
  return out.ints;
}

inline __m256i half(const __m512i& whole, int h) { return Wide{__m512(whole)}.halves[h]; }

inline __m512 widen_float16(__m256i from) {
  return __m512(join(__m256i(_mm256_cvtph_ps(_mm256_castsi256_si128(from))),
                     __m256i(_mm256_cvtph_ps(_mm256_extracti128_si256(from, 1)))));
}

inline __m512i widen_shorts(__m256i from) {
  return join(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(from)),
              _mm256_cvtepu16_epi32(_mm256_extracti128_si256(from, 1)));
}

inline __m512i widen_bytes(__m128i from) {
  return join(_mm256_cvtepi8_epi32(from), _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(from, from)));
}

inline __m512i dot_shorts(const __m512i& a, const __m512i& b) {
  return join(_mm256_madd_epi16(half(a, 0), half(b, 0)), _mm256_madd_epi16(half(a, 1), half(b, 1)));
}

inline __m512i dot_pairs(const __m512i& a, const __m512i& b) {
  return join(_mm256_maddubs_epi16(half(a, 0), half(b, 0)),
              _mm256_maddubs_epi16(half(a, 1), half(b, 1)));
}

// VPDPBUSD: bytes in fours, unsigned in `a` and signed in `b`.
inline __v16si dot_quads(const __v16si& a, const __v16si& b) {
  const auto x = __v32hu(a);
  const auto y = __v32hi(b), low = __v32hi(__v32hu(b) << 8) >> 8;
  return __v16si(dot_shorts(__m512i(x & 0xff), __m512i(low))) +
         __v16si(dot_shorts(__m512i(x >> 8), __m512i(y >> 8)));
}

}  // namespace software

#define _mm512_fmadd_ps software::fmadd
#define _mm512_maskz_cvtph_ps(every_lane, from) software::widen_float16(from)
#define _mm512_maskz_cvtepu16_epi32(every_lane, from) software::widen_shorts(from)
#define _mm512_maskz_cvtepi8_epi32(every_lane, from) software::widen_bytes(from)
#define _mm512_madd_epi16 software::dot_shorts
#define _mm512_maddubs_epi16 software::dot_pairs

// Without this name, the kernels' only plain `asm` statement is that of `add_quad_products`.
#undef __AVX2__
#define __AVX512F__ 1
#ifndef WITHOUT_VNNI
#define __AVX512VNNI__ 1
#define asm(...) sum += software::dot_quads(weights, inputs)
#endif
