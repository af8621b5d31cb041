// One request's verification. `ops/sampling/rules.py` states the rules; here they read rows only as
// they come to need them.
#pragma once

#include "noise.h"

// Runs `body(i)` for each `i` below `count`. The team's size never varies, as OpenMP would
// otherwise end and start threads.
template <class Body>
void parallel_for(int64_t count, int threads, Body body) {
  if (threads == 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
  } else if (count <= threads) {
    // Each thread takes the item of its own number, which it may have prefetched.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int64_t i = 0; i < count; ++i) body(i);
  } else {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t i = 0; i < count; ++i) body(i);
  }
}

// `max(share * p - q, 0)`, on the scale of `p`'s weights. Without `q`, the draft was not drawn.
struct Residual {
  const Distribution &p, *q;
  int64_t draft;
  double share;

  INLINE void group_weights(int64_t first, float* out) const {
    p.group_weights(first, out);
    if (!q) {
      if (first <= draft && draft < first + kGroupSize) out[draft - first] = 0;
      return;
    }
    float taken[kGroupSize];
    q->group_weights(first, taken);
    const float factor = std::min(p.total() / (q->total() * share), 1e38);
    UNROLL for (int i = 0; i < kGroupSize; i += kLanes) {
      store(out + i, larger(load(out + i) - factor * load(taken + i), Floats{}));
    }
  }

  // Whether its mass exceeds `limit`. The sum stops growing once that is known.
  bool exceeds(double limit) const {
    const double needed = limit * p.total() / share;
    Sum sum;
    p.row().for_groups(p.floor(), [&](int64_t first, const float*) INLINE_LAMBDA {
      if (sum.so_far() > needed) return;
      float weights[kGroupSize];
      group_weights(first, weights);
      sum.add<kGroupSize>([&](int i) INLINE_LAMBDA { return load(weights + i); });
    });
    return sum.total() > needed;
  }
};

class Round {
 public:
  // With more than one thread, rows are prepared ahead, as many at a time as there are threads.
  Round(const Logits& logits, const Entry& entry, uint64_t key, const int64_t* tokens,
        Dtype draft_dtype, int threads)
      : entry_(entry),
        key_(key),
        drafts_(tokens + entry.first_draft),
        vocab_(logits.vocab),
        threads_(threads),
        num_rows_(entry.num_drafts + !(entry.flags & kNoBonus)),
        has_q_(entry.rule >= kRejection && (entry.draft_address_low || entry.draft_address_high)) {
    const uint64_t address = join(entry.draft_address_low, entry.draft_address_high);
    const Logits draft_logits = {reinterpret_cast<const char*>(address), draft_dtype,
                                 entry.draft_stride, vocab_};
    const Filters draft_filters = entry.flags & kFinalDrafts ? kNoFilters : entry.filters;
    rows_.reserve(num_rows_ + entry.num_drafts);
    for (int i = 0; i < num_rows_; ++i) {
      rows_.emplace_back(logits, int64_t{entry.first_row} + i, entry.filters);
      if (has_q_ && i < entry.num_drafts) rows_.emplace_back(draft_logits, i, draft_filters);
    }
  }

  // Writes one row of `verify`'s result.
  void run(int32_t* out, int64_t max_drafts) {
    const auto [kept, last] = entry_.rule == kBlockwise   ? block()
                              : entry_.rule == kRejection ? rejection()
                                                          : matching();
    const bool lacks_token = kept < num_rows_ && last == kPlaceholder;
    out[0] = !is_finite() ? kNotFinite : lacks_token ? kNoToken : kOk;
    out[1] = kept;
    int32_t* tokens = std::copy_n(drafts_, kept, out + 2);
    *tokens = last;
    std::fill(tokens + 1, out + 3 + max_drafts, kPlaceholder);
  }

 private:
  struct Outcome {
    int kept;
    int32_t last;
  };

  Outcome matching() {
    for (int i = 0;; ++i) {
      if (!has_token(i)) return {i, kPlaceholder};
      const int32_t choice =
          entry_.rule == kGreedy ? p(i).row().argmax() : draw(p(i), noise(kCoupledNoise, i));
      if (i == entry_.num_drafts || drafts_[i] != choice) return {i, choice};
    }
  }

  Outcome rejection() {
    int i = 0;
    for (; is_usable(i); ++i) {
      if (!(noise(kAcceptNoise, i).uniform() < ratio(i))) return redraw(i, 1);
    }
    return bonus(i);
  }

  Outcome block() {
    // Once a weight is 0, no later draft can be kept.
    std::vector<double> w = {1};
    int n = 0;
    for (; w[n] > 0 && is_usable(n); ++n) w.push_back(std::min(w[n] * ratio(n), 1.0));
    for (int i = n; i > 0; --i) {
      // No threshold exceeds its weight, which settles most tests without a sum.
      const double u = noise(kAcceptNoise, i - 1).uniform();
      if (u >= w[i]) continue;
      if (i == n) return bonus(n);
      // This is `u < r / (r + 1 - w)`, solved for `r`.
      if (residual(i, w[i]).exceeds(u * (1 - w[i]) / (1 - u))) return redraw(i, w[i]);
    }
    return n ? redraw(0, 1) : bonus(0);
  }

  Outcome bonus(int i) {
    return {i, has_token(i) ? draw(p(i), noise(kRedrawNoise, 0)) : kPlaceholder};
  }

  Outcome redraw(int i, double share) {
    const Residual rest = residual(i, share);
    const int32_t token = Race(noise(kRedrawNoise, 0)).run(p(i), [&](int64_t first, float* out) {
      rest.group_weights(first, out);
    });
    return token == kPlaceholder ? bonus(i) : Outcome{i, token};
  }

  Residual residual(int i, double share) {
    return {p(i), has_q_ ? &q(i) : nullptr, drafts_[i], share};
  }

  // `p / q` at draft `i`, and 0 where `q` could not have drawn it.
  double ratio(int i) {
    const double q_x = has_q_ ? q(i).prob(drafts_[i]) : 1;
    return q_x > 0 ? p(i).prob(drafts_[i]) / q_x : 0;
  }

  bool has_token(int i) { return i < num_rows_ && p(i).row().is_good(); }

  bool is_usable(int i) {
    return i < entry_.num_drafts && drafts_[i] >= 0 && drafts_[i] < vocab_ && has_token(i) &&
           (!has_q_ || q(i).row().is_good());
  }

  // The target rows that the rule never reached get no more than a scan.
  bool is_finite() {
    const int reached = has_q_ ? (prepared_ + 1) / 2 : prepared_;
    parallel_for(num_rows_ - reached, threads_,
                 [&](int64_t i) { rows_[place(reached + i)].prepare(Need::kScan); });
    bool finite = true;
    for (int i = 0; i < num_rows_; ++i) finite &= rows_[place(i)].row().is_finite();
    return finite;
  }

  int place(int i) const { return has_q_ ? 2 * i : i; }
  const Distribution& p(int i) { return prepared(place(i)); }
  const Distribution& q(int i) { return prepared(place(i) + 1); }

  const Distribution& prepared(int index) {
    const Need need = entry_.rule == kGreedy    ? Need::kScan
                      : entry_.rule == kCoupled ? Need::kCut
                                                : Need::kTotal;
    while (prepared_ <= index) {
      const int count = std::min<int>(threads_, rows_.size() - prepared_);
      parallel_for(count, threads_, [&](int64_t i) {
        const size_t own = prepared_ + i, next = own + threads_;
        rows_[own].prepare(need, next < rows_.size() ? &rows_[next].row() : nullptr);
      });
      prepared_ += count;
    }
    return rows_[index];
  }

  Noise noise(Purpose purpose, int step) const {
    return Noise(entry_, key_, purpose, step, drafts_);
  }

  const Entry& entry_;
  uint64_t key_;
  const int64_t* drafts_;
  int64_t vocab_;
  int threads_, num_rows_;
  bool has_q_;
  std::vector<Distribution> rows_;  // In reading order: each target row, then its draft row.
  int prepared_ = 0;
};
