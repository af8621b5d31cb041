// A row's distribution after its filters, held as a cut and a total rather than as probabilities.
#pragma once

#include "prefix.h"
#include "weight.h"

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

  // Zeroes the `weights` of the ties that it drops, among the tokens from `first` on.
  INLINE Floats drop_ties(Floats weights, Floats logits, int32_t first) const {
    return logits == value ? (lane_numbers() + first <= last ? weights : Floats{}) : weights;
  }
};

// The cut after the first `count` tokens in order, or after all the finite ones if they are fewer.
inline Cut top_k_cut(const Row& row, int64_t count) {
  return Cut::after(PrefixSearch(row, Count{}, count, row.vocab()).run(), row);
}

// What a caller will ask of a row. Each level includes those before it.
enum class Need { kScan, kCut, kTotal };

class Distribution {
 public:
  Distribution(const Logits& logits, int64_t index, Filters filters)
      : row_(logits, index), filters_(filters) {}

  // Call once, before anything else. Only `row()` may be used if the row turns out to be bad.
  // `next`, if given, is fetched from memory while this row keeps the processor busy.
  void prepare(Need need, const Row* next = nullptr) {
    row_.scan();
    if (need == Need::kScan || !row_.is_good()) return;
    const auto [scale, log_min_p, top_p, top_k] = filters_;
    weight_ = Weight(row_.largest(), scale);
    if (log_min_p > -kInfinity) tighten({weight_.logit_at(log_min_p)});
    if (top_k > 0 && top_k < row_.vocab()) tighten(top_k_cut(row_, top_k));
    if (need == Need::kTotal || top_p < 1) total_ = sum_weights(next ? *next : row_);
    if (top_p < 1) {
      const Prefix prefix = PrefixSearch(row_, weight_, top_p * total_, total_).run(cut_.value);
      if (tighten(Cut::after(prefix, row_))) total_ = prefix.reached;
    }
  }

  const Row& row() const { return row_; }
  double total() const { return total_; }

  // Tokens below this logit weigh nothing.
  float floor() const { return weight_.floor(); }

  // Writes the weights of the group that starts at the token `first`.
  INLINE void group_weights(int64_t first, float* out) const {
    float buffer[kGroupSize];
    const float* logits = row_.group(first / kGroupSize, buffer);
    const Weight weight = weight_;
    UNROLL for (int i = 0; i < kGroupSize; i += kLanes) store(out + i, weight(load(logits + i)));
    if (first + kGroupSize - 1 <= cut_.last) return;
    UNROLL for (int i = 0; i < kGroupSize; i += kLanes) {
      store(out + i, cut_.drop_ties(load(out + i), load(logits + i), first + i));
    }
  }

  // For each group from `first` on, a weight that none of its tokens exceeds.
  INLINE Floats bounds(int64_t first) const { return weight_(load(row_.maxima() + first)); }

  double logprob(int64_t token) const {
    const float logit = row_[token];
    return cut_.keeps(logit, token) ? weight_.z(logit) - std::log(total_) : -kInfinity;
  }
  double prob(int64_t token) const { return std::exp(logprob(token)); }

 private:
  bool tighten(Cut cut) {
    if (!cut.is_tighter_than(cut_)) return false;
    cut_ = cut;
    weight_.raise_floor(cut.value);
    return true;
  }

  double sum_weights(const Row& next) const {
    const Weight weight = weight_;
    Sum sum;
    row_.for_groups(floor(), [&](int64_t first, const float* logits) INLINE_LAMBDA {
      next.prefetch_group(first);
      if (__builtin_expect(first + kGroupSize - 1 <= cut_.last, true)) {
        return sum.add<kGroupSize>([&](int i) INLINE_LAMBDA { return weight(load(logits + i)); });
      }
      float weights[kGroupSize];
      group_weights(first, weights);
      sum.add<kGroupSize>([&](int i) INLINE_LAMBDA { return load(weights + i); });
    });
    return sum.total();
  }

  Row row_;
  Filters filters_;
  Weight weight_;
  Cut cut_;
  double total_ = 1;
};
