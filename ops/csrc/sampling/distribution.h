// A row's distribution after its filters, held as a cut and a total rather than as probabilities.
#pragma once

#include "prefix.h"

// `exp(z)`: a token's probability, up to the row's total.
struct Weight {
  float largest, scale;

  template <class T>
  INLINE T z(T logit) const {
    return (logit - largest) * scale;
  }
  INLINE Floats operator()(Floats logits) const { return exponential(z(logits)); }
};

// Keeps the logits above `value`, and those equal to it up to the token `last`.
struct Cut {
  float value = kLowest;
  int32_t last = INT32_MAX;

  static Cut after(const Prefix& prefix, const Row& row) {
    return {prefix.value, prefix.splits_tie ? row.find(prefix.value, prefix.ties) : INT32_MAX};
  }

  bool keeps(float logit, int64_t token) const {
    return logit > value || (logit == value && token <= last);
  }
  bool is_tighter_than(Cut other) const { return other.keeps(value, last); }

  // Zeroes `weights` for the dropped tokens among those from `first` on.
  INLINE Floats apply(Floats weights, Floats logits, int64_t first) const {
    if (first + kLanes - 1 <= last) return logits >= value ? weights : Floats{};
    const Floats tied = lane_numbers() + int32_t(first) <= last ? weights : Floats{};
    return logits > value ? weights : logits == value ? tied : Floats{};
  }
};

// The cut after the first `count` tokens in order, or after all the finite ones if they are fewer.
inline Cut top_k_cut(const Row& row, int64_t count) {
  return Cut::after(PrefixSearch(row, Count{}, count, row.vocab()).run(), row);
}

// The lowest logit whose `z` reaches `log_min_p`, by bisection over the floats themselves.
inline float min_p_floor(Weight weight, float log_min_p) {
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
  int64_t low = flip(bit_cast<int32_t>(kLowest)), high = flip(bit_cast<int32_t>(weight.largest));
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (weight.z(bit_cast<float>(flip(middle))) >= log_min_p) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return bit_cast<float>(flip(low));
}

// What a caller will ask of a row. Each level includes those before it.
enum class Need { kScan, kCut, kTotal };

class Distribution {
 public:
  Distribution(const Logits& logits, int64_t index, Filters filters)
      : row_(logits, index), filters_(filters) {}

  // Call once, before anything else. Only `row()` may be used if the row turns out to be bad.
  void prepare(Need need) {
    row_.scan();
    if (need == Need::kScan || !row_.is_good()) return;
    weight_ = {row_.largest(), filters_.scale};
    if (filters_.log_min_p > -kInfinity) cut_.value = min_p_floor(weight_, filters_.log_min_p);
    if (filters_.top_k > 0 && filters_.top_k < row_.vocab()) tighten(top_k_cut(row_, filters_.top_k));
    if (need == Need::kTotal || filters_.top_p < 1) total_ = sum_weights();
    if (filters_.top_p < 1) {
      const PrefixSearch search(row_, weight_, filters_.top_p * total_, total_);
      const Prefix prefix = search.run(cut_.value);
      if (tighten(Cut::after(prefix, row_))) total_ = prefix.reached;
    }
  }

  const Row& row() const { return row_; }
  double total() const { return total_; }

  // No token below this logit adds to a sum: all of them together are lost in its rounding.
  float floor() const {
    return std::max(cut_.value, std::nextafter(weight_.largest - 32 / weight_.scale, kLowest));
  }

  // The weights of the tokens from `first` on, given their logits.
  INLINE Floats weights(Floats logits, int64_t first) const {
    return cut_.apply(weight_(logits), logits, first);
  }

  INLINE void group_weights(int64_t group, float* out) const {
    float buffer[kGroupSize];
    const float* logits = row_.group(group, buffer);
    UNROLL for (int i = 0; i < kGroupSize; i += kLanes) {
      store(out + i, weights(load(logits + i), group * kGroupSize + i));
    }
  }

  // For each group from `first` on, a weight that none of its tokens exceeds.
  INLINE Floats bounds(int64_t first) const {
    const Floats maxima = load(row_.maxima() + first);
    return maxima >= cut_.value ? weight_(maxima) : Floats{};
  }

  double logprob(int64_t token) const {
    const float logit = row_[token];
    return cut_.keeps(logit, token) ? weight_.z(logit) - std::log(total_) : -kInfinity;
  }
  double prob(int64_t token) const { return std::exp(logprob(token)); }

 private:
  bool tighten(Cut cut) {
    if (!cut.is_tighter_than(cut_)) return false;
    cut_ = cut;
    return true;
  }

  double sum_weights() const {
    Sum sum;
    row_.for_groups(floor(), [&](int64_t first, const float* logits) INLINE_LAMBDA {
      sum.add<kGroupSize>([&](int i) INLINE_LAMBDA { return weights(load(logits + i), first + i); });
    });
    return sum.total();
  }

  Row row_;
  Filters filters_;
  Weight weight_ = {};
  Cut cut_;
  double total_ = 1;
};
