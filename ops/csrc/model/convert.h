// Turns one step of a row's float32 activations into each format's `Input`.
#pragma once

#include "matrix.h"

template <class Input>
INLINE void convert(const float* x, Input& input) {
  static_assert(std::is_same_v<decltype(+input.values), float*>);
  std::memcpy(input.values, x, sizeof input.values);
}

INLINE void convert(const float* x, PairFormat::Input& input) {
  for (int k = 0; k < PairFormat::kDepth; ++k) narrow(x[k], input.values[k]);
}

INLINE void convert(const float* x, Int8Format::Input& input) {
  constexpr int kVectors = Int8Format::kDepth / kLanes;
  Floats values[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(x + v * kLanes);
  hadamard(values);
  // Compared as integers, NaN is the largest size, so it reaches the scale and the row's output.
  Ints sizes = {};
  UNROLL for (Floats value : values) sizes = kLarger(sizes, Ints(value) & 0x7fffffff);
  const float largest = std::max(bit_cast<float>(reduce(sizes, kLarger)), 1e-28f);
  const Floats inverse = splat(127 / largest);
  Words sums = {};
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Words levels = Words(values[v] * inverse + kRounder) - kRounderBits;
    store_low_bytes(input.values + v * kLanes, levels);
    sums += levels;
  }
  input.scale = largest * (1.0f / 127);
  input.first_sum = kRounderBits - kByteOffset * reduce(sums, kAdd);
}
