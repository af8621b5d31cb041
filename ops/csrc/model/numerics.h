// Arithmetic that the kernels share. Each function rounds alike at every vector width.
#pragma once

#include <cmath>

#include "export.h"
#include "vector.h"

// Adding this to a float below 2^22 leaves its nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr int32_t kRounderBits = 0x4b400000;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Comparisons with NaN are false, so NaN passes through.
INLINE Floats clamp(Floats x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

// e^x within two units in the last place. It is 0 below -64, so that no slow subnormal follows.
INLINE Floats exponential(Floats x) {
  const Floats bounded = clamp(x, -64.0f, 88.0f);
  const Floats shifted = madd(bounded, splat(1.44269504f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  // ln 2 comes in two parts, the first so short that its product is exact.
  Floats rest = madd(twos, splat(-0x1.62ep-1f), bounded);
  rest = madd(twos, splat(-0x1.0bfbe8p-15f), rest);
  Floats series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = madd(series, rest, splat(term));
  }
  return x < -64.0f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

INLINE Floats silu(Floats x) { return x < -64.0f ? x * 0.0f : x / (1.0f + exponential(-x)); }

// Sums are kept in 16 interleaved parts on every path, whatever its vector width.
constexpr int kSumParts = 16;

// Sums `term(i)`, the vector of terms from `i` on, between two multiples of `kSumParts`.
template <class Term>
INLINE float ordered_sum(int64_t begin, int64_t end, Term term) {
  Floats sums[kSumParts / kLanes] = {};
  for (int64_t i = begin; i < end; i += kSumParts) {
    UNROLL for (int v = 0; v < kSumParts / kLanes; ++v) sums[v] += term(i + v * kLanes);
  }
  UNROLL for (int half = kSumParts / kLanes / 2; half > 0; half /= 2) {
    UNROLL for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
  }
  return reduce(sums[0], kAdd);
}

// Multiplies each lane's `Count` values by the Hadamard matrix of ones and minus ones.
template <int Count>
INLINE void hadamard_across(Floats (&values)[Count]) {
  UNROLL for (int distance = Count / 2; distance > 0; distance /= 2) {
    UNROLL for (int pair = 0; pair < Count / 2; ++pair) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const Floats a = values[i], b = values[i + distance];
      values[i] = a + b, values[i + distance] = a - b;
    }
  }
}

// The same for the one list of `Count * kLanes` values that the vectors hold.
template <int Count>
INLINE void hadamard(Floats (&values)[Count]) {
  hadamard_across(values);
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    const Floats signs = (lane_numbers() & distance) == 0 ? splat(1.0f) : splat(-1.0f);
    UNROLL for (Floats& value : values) value = madd(value, signs, partners(value, distance));
  }
}

// Rounds values to levels in [-127, 127], and returns their scale. `least` bounds their size.
template <int Count>
INLINE float round_to_bytes(const Floats (&values)[Count], Words (&levels)[Count], float least) {
  // Compared as integers, NaN is the largest size, so it reaches the scale and the row's output.
  Ints sizes = {};
  UNROLL for (Floats value : values) sizes = kLarger(sizes, Ints(value) & 0x7fffffff);
  const float largest = std::max(bit_cast<float>(reduce(sizes, kLarger)), least);
  const Floats inverse = splat(127 / largest);
  UNROLL for (int v = 0; v < Count; ++v) {
    levels[v] = Words(values[v] * inverse + kRounder) - kRounderBits;
  }
  return largest * (1.0f / 127);
}

// Writes `norm(x)` to `out`, which may be `x`.
inline void apply_norm(const Norm& norm, const float* x, float* out) {
  const int64_t size = norm.size;
  const float squares = ordered_sum(0, round_up(size, kSumParts), [&](int64_t i) {
    const Floats value = load_some(x + i, size - i);
    return value * value;
  });
  const float factor = 1.0f / std::sqrt(squares / size + float(norm.eps));
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * factor * norm.weight[i];
}

// Each `narrow` rounds to nearest, ties to even, as PyTorch does.
INLINE void narrow(float value, float& out) { out = value; }

INLINE void narrow(float value, Bfloat16& out) {
  const auto bits = bit_cast<uint32_t>(value);
  out.bits = std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(float value, Float16& out) {
  const float size = std::fabs(value);
  const auto bits = bit_cast<uint32_t>(size);
  const uint32_t normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats from 0.5 to 1 are spaced as float16's subnormals are.
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t magnitude = size < 0x1p-14f ? subnormal : std::min(normal, 0x7c00u);
  out.bits = std::isnan(value) ? 0x7e00 : magnitude | bit_cast<uint32_t>(value) >> 31 << 15;
}
