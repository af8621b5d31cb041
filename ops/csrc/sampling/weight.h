// `exp(z)`: a token's probability, up to its row's total.
#pragma once

#include "lanes.h"

class Weight {
 public:
  Weight() = default;
  Weight(float largest, float scale)
      : largest_(largest), scale_(scale), rate_(scale * 1.442695041), floor_(logit_at(kLeastZ)) {}

  float z(float logit) const { return (logit - largest_) * scale_; }

  // The lowest logit whose `z` reaches `least`, by bisection over the floats themselves.
  float logit_at(float least) const {
    const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
    int64_t low = flip(bit_cast<int32_t>(kLowest)), high = flip(bit_cast<int32_t>(largest_));
    while (low < high) {
      const int64_t middle = (low + high) >> 1;
      const bool reaches = z(bit_cast<float>(flip(middle))) >= least;
      low = reaches ? low : middle + 1;
      high = reaches ? middle : high;
    }
    return bit_cast<float>(flip(low));
  }

  // Logits below the floor weigh nothing.
  float floor() const { return floor_; }
  void raise_floor(float logit) { floor_ = std::max(floor_, logit); }

  // Most of a sampler's arithmetic is here, so this does without the range checks and the last
  // bit of `exponential`. Whatever it makes of a logit below the floor is masked off.
  INLINE Floats operator()(Floats logits) const {
    const Floats gap = logits - largest_;
    const Floats shifted = madd(gap, splat(rate_), splat(kRounder));
    const Floats rest = madd(gap, splat(rate_), kRounder - shifted);
    // A minimax fit of 2^rest on [-0.5, 0.5], within 1e-7.
    Floats power = splat(0.0013264727f);
    UNROLL for (float term : {0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f}) {
      power = madd(power, rest, splat(term));
    }
    return logits >= floor_ ? Floats(Words(power) + (Words(shifted) << 23)) : Floats{};
  }

 private:
  // Far below what the noise or a sum can resolve, and far above the slow subnormals.
  static constexpr float kLeastZ = -64;

  float largest_ = 0, scale_ = 1, rate_ = 1, floor_ = 0;
};
