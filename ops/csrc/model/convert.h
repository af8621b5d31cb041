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
  Words levels[kVectors], sums = {};
  input.scale = round_to_bytes(values, levels, 1e-28f);
  store_factors(input.factors, levels);
  UNROLL for (Words level : levels) sums += level;
  input.first_sum = kRounderBits - unsigned_excess(sums);
}
