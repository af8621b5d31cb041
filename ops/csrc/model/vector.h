// With `instructions.h`, the only file that names an instruction set.
// Kernels are written over `Floats` and `Ints`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr bool kFusedMadd = kLanes > 4;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
// E4M3. It loads as a 256th of its value, which is what its bits mean within a float16.
struct Float8 {
  uint8_t bits;
};

template <class To>
INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&from);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }
INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
INLINE void prefetch_to_second_level(const void* address) { __builtin_prefetch(address, 0, 2); }

// Hides where a pointer came from, so that the compiler keeps nothing derived from it aside.
template <class T>
INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

#if defined(__AVX512F__)

INLINE Floats madd(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(-1, read<__m256i>(from)); }
INLINE Floats load(const Bfloat16* from) {
  return Floats(Words(_mm512_maskz_cvtepu16_epi32(-1, read<__m256i>(from))) << 16);
}
INLINE Floats load(const int8_t* from) {
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(-1, read<__m128i>(from))), Floats);
}
INLINE Floats load(const Float8* from) {
  const auto halves = Halves(_mm256_cvtepi8_epi16(read<__m128i>(from))) << 7 & 0xbfff;
  return _mm512_maskz_cvtph_ps(-1, __m256i(halves));
}

#elif defined(__AVX2__)

INLINE Floats madd(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
INLINE Floats load(const Bfloat16* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}
INLINE Floats load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
INLINE Floats load(const Float8* from) {
  return _mm256_cvtph_ps(__m128i(Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(from))) << 7 & 0xbfff));
}

#else

INLINE Floats madd(Floats a, Floats b, Floats sum) { return a * b + sum; }
INLINE Words load_halves(const void* from) {
  return __builtin_convertvector(read<Halves>(from), Words);
}
INLINE Floats load(const Bfloat16* from) { return Floats(load_halves(from) << 16); }
INLINE Floats load(const Float16* from) {
  const Words half = load_halves(from), exponent = half & 0x7c00;
  const Words normal = ((half & 0x7fff) << 13) + ((127 - 15) << 23);
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Words finite = exponent == 0 ? subnormal : normal;
  return Floats((exponent == 0x7c00 ? normal | 0x7f800000 : finite) | (half >> 15 << 31));
}
INLINE Ints load_bytes(const void* from) {
  return Ints((Words{} + read<uint32_t>(from)) * Words{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
}
INLINE Floats load(const int8_t* from) { return __builtin_convertvector(load_bytes(from), Floats); }
INLINE Floats load(const Float8* from) {
  const Halves halves = __builtin_convertvector(Words(load_bytes(from)) << 7 & 0xbfff, Halves);
  return load(reinterpret_cast<const Float16*>(&halves));
}

#endif

// `dot_shorts` sums the products of each lane's two 16-bit numbers. `dot_pairs` does the same for
// each two bytes, unsigned in `levels` and signed in `inputs`, where the sum fits in 16 bits.
#if defined(__AVX512F__)

INLINE Ints dot_shorts(Shorts a, Shorts b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
INLINE Shorts dot_pairs(Ints levels, Ints inputs) {
  return Shorts(_mm512_maddubs_epi16(__m512i(levels), __m512i(inputs)));
}

#elif defined(__AVX2__)

INLINE Ints dot_shorts(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Shorts dot_pairs(Ints levels, Ints inputs) {
  return Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(inputs)));
}

#else

INLINE Ints dot_shorts(Shorts a, Shorts b) {
#if defined(__SSE2__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Shorts both) { return Ints(Words(both) << 16) >> 16; };
  return low(a) * low(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}
INLINE Shorts dot_pairs(Ints levels, Ints inputs) {
  const auto w = Shorts(levels), x = Shorts(inputs);
  return (w & 0xff) * (((x & 0xff) ^ 0x80) - 0x80) + (w >> 8) * (x >> 8);
}

#endif

// Adds to each lane the products of its four unsigned `weights` and four signed `inputs`.
#if defined(__AVX512VNNI__)

constexpr bool kHasVnni = true;
INLINE Ints add_quad_products(Ints sum, Ints weights, Ints inputs) {
  // Given the intrinsic, GCC 12 copies the sum to another register and back around each use.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

#else

constexpr bool kHasVnni = false;
Ints add_quad_products(Ints sum, Ints weights, Ints inputs);

#endif

// Keeps a loaded vector from being loaded again for each use; loads limit the larger tiles.
// It also keeps a chain of integer sums from being reordered into more terms than registers.
template <class Vector>
INLINE Vector in_register(Vector value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Tells the core that this thread is spinning.
INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// `sum += a * b` in place. Left to choose, GCC moves a tile's sums from register to register.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = madd(a, b, sum);
#endif
}

INLINE void store_low_bytes(int8_t* to, Words value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto gathered = Words(_mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400)));
  const uint32_t bytes[] = {gathered[0], gathered[4]};
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(value, Bytes);
#endif
  std::memcpy(to, &bytes, kLanes);
}

// Stores numbers that fit in a signed byte each.
template <int Count>
INLINE void store_as_bytes(int8_t* to, const Words (&values)[Count]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  UNROLL for (int v = 0; v < Count; v += 4) {
    const __m256i early = _mm256_packs_epi32(__m256i(values[v]), __m256i(values[v + 1]));
    const __m256i late = _mm256_packs_epi32(__m256i(values[v + 2]), __m256i(values[v + 3]));
    const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(early, late),
                                                      _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    std::memcpy(to + v * kLanes, &bytes, sizeof bytes);
  }
#else
  UNROLL for (int v = 0; v < Count; ++v) store_low_bytes(to + v * kLanes, values[v]);
#endif
}

// Loads `count` elements, or a whole vector if there are more. The other lanes are zero.
template <class T>
INLINE Floats load_some(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

INLINE void store_some(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  if (count > 0) std::memcpy(to, &value, count * sizeof(float));
}

INLINE Ints lane_numbers() {
  Ints numbers = {};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Fills a vector with copies of the `Unit` at `from`.
template <class Vector, class Unit>
INLINE Vector repeat(const void* from) {
  typedef Unit Units __attribute__((vector_size(sizeof(Vector))));
  return Vector(Units{} + read<Unit>(from));
}

// Gives each lane the value of the lane whose number differs from its own in the bit `distance`.
template <class Vector>
INLINE Vector partners(Vector value, int distance) {
#if defined(__clang__)
  Vector swapped = value;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = value[lane ^ distance];
  return swapped;
#else
  return __builtin_shuffle(value, lane_numbers() ^ distance);
#endif
}

// Folds the lanes into one, in a tree.
template <class Vector, class Combine>
INLINE auto reduce(Vector value, Combine combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, partners(value, distance));
  }
  return value[0];
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };
