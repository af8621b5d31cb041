// The random numbers that `ops/sampling/philox.py` defines, and the draw that uses them.
#pragma once

#include "distribution.h"

enum Purpose : uint32_t { kCoupledNoise, kDraftNoise, kAcceptNoise, kRedrawNoise };

// The hash of `core/token_hash.py`, after `count` more tokens.
inline uint64_t extend_hash(uint64_t hash, const int64_t* tokens, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    hash = (hash + tokens[i * stride] + 1) * 0x5851F42D4C957F2D;
    hash ^= hash >> 32;
  }
  return hash;
}

class Noise {
 public:
  // `drafts` are the round's, of which there are at least `step`.
  Noise(const Entry& entry, uint64_t key, Purpose purpose, uint32_t step, const int64_t* drafts,
        int64_t stride = 1)
      : key_(entry.flags & kSeeded ? join(entry.seed_low, entry.seed_high) : key),
        context_(join(entry.context_low, entry.context_high)),
        stream_(entry.stream) {
    context_ = purpose == kCoupledNoise ? extend_hash(context_, drafts, step, stride)
                                        : context_ ^ uint64_t{purpose + 256 * step} << 32;
  }

  float uniform() const { return (words(0)[0][0] >> 8) * 0x1p-24f; }

  // Philox4x32-10 at the indices from `first` on, one in each lane.
  INLINE std::array<Words, 4> words(uint32_t first) const {
    Words c0 = Words(lane_numbers()) + first, c1 = Words{} + uint32_t(context_);
    Words c2 = Words{} + uint32_t(context_ >> 32), c3 = Words{} + stream_;
    uint32_t k0 = key_, k1 = key_ >> 32;
    UNROLL for (int round = 0; round < 10; ++round) {
      const auto [high0, low0] = multiply(c0, 0xD2511F53);
      const auto [high2, low2] = multiply(c2, 0xCD9E8D57);
      c0 = high2 ^ c1 ^ k0, c1 = low2, c2 = high0 ^ c3 ^ k1, c3 = low0;
      k0 += 0x9E3779B9, k1 += 0xBB67AE85;
    }
    return {c0, c1, c2, c3};
  }

 private:
  static INLINE std::array<Words, 2> multiply(Words a, uint32_t b) {
    const auto even = Words(multiply_low(Pairs(a), b));
    const auto odd = Words(multiply_low(Pairs(a) >> 32, b));
    const Ints low = (lane_numbers() & ~1) + (lane_numbers() & 1) * kLanes;
    return {pick_lanes(even, odd, low + 1), pick_lanes(even, odd, low)};
  }

  uint64_t key_, context_;
  uint32_t stream_;
};

// The race for the largest `weight / E`, which is the largest `log(weight) + gumbel`.
//
// Each `E` is `-log1p(-u)`, which is at least `u`. So `u` alone rules out nearly every group, and
// nearly every token of the others, and only a few dozen logarithms are taken in a row.
class Race {
 public:
  explicit Race(Noise noise) : noise_(noise) {}

  // Returns the winner, or the placeholder if every weight is 0. `weights(first, out)` writes a
  // group's weights, none of which exceeds its token's weight in `limit`.
  template <class Weights>
  int32_t run(const Distribution& limit, Weights weights) {
    for (int64_t base = 0; base < limit.row().groups(); base += kLanes) {
      const Floats bounds = limit.bounds(base);
      if (!may_win(bounds, splat(kLeastDraw / kGroupSize))) continue;
      const auto words = noise_.words(kGroupIndex + base);
      const Floats draws = to_unit(words[0]);
      for_marked(may_win(bounds, draws / float{kGroupSize}), [&](int lane) {
        float group_weights[kGroupSize];
        weights((base + lane) * kGroupSize, group_weights);
        enter(base + lane, group_weights, draws[lane], words[1][lane] >> 26);
      });
    }
    return winner_;
  }

 private:
  static constexpr uint32_t kGroupIndex = 1u << 31;
  static constexpr int kCallsPerGroup = kGroupSize / 4;
  static constexpr float kLeastDraw = 0x1p-33f;

  static INLINE Floats to_unit(Words words) {
    const Floats unit = (__builtin_convertvector(words, Floats) + 0.5f) * 0x1p-32f;
    return clamp(unit, 0, 1 - 0x1p-24f);
  }

  // The slack covers rounding, so that skipping never changes the winner.
  INLINE unsigned may_win(Floats weights, Floats least_noise) const {
    return at_least(weights, larger(least_noise * (best_ * 0.999f), splat(0x1p-126f)));
  }

  void enter(int64_t group, const float* weights, float draw, int holder) {
    const float least = -std::log1p(-draw) / kGroupSize;
    float draws[kGroupSize];
    for (int call = 0; call < kCallsPerGroup; call += kLanes) {
      const auto words = noise_.words(group * kCallsPerGroup + call);
      for (int w = 0; w < 4; ++w) store(draws + w * kCallsPerGroup + call, to_unit(words[w]));
    }
    draws[holder] = 0;
    for (int i = 0; i < kGroupSize; i += kLanes) {
      for_marked(may_win(load(weights + i), load(draws + i) + least), [&](int lane) {
        const float score = weights[i + lane] / (least - std::log1p(-draws[i + lane]));
        if (score > best_) best_ = score, winner_ = group * kGroupSize + i + lane;
      });
    }
  }

  Noise noise_;
  float best_ = 0;
  int32_t winner_ = kPlaceholder;
};

// Draws from a good row.
inline int32_t draw(const Distribution& p, Noise noise) {
  return Race(noise).run(p, [&](int64_t first, float* out) { p.group_weights(first, out); });
}
