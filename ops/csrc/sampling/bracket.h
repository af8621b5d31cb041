// Guesses from a sample of a row where a cut will fall. A wrong guess costs only time.
#pragma once

#include "row.h"

struct Bracket {
  float low = kLowest, high = kInfinity;
};

// A histogram of a measure over evenly spread runs of a good row.
class Sample {
 public:
  static constexpr int kSize = 1024;

  template <class Measure>
  Sample(const Row& row, Measure measure) : vocab_(row.vocab()) {
    float logits[kSize], sizes[kSize], buffer[kGroupSize];
    for (int i = 0; i < kSize; i += kSumParts) {
      std::copy_n(row.group(i * row.groups() / kSize, buffer), kSumParts, logits + i);
    }
    Floats lowest = splat(row.largest());
    for (int i = 0; i < kSize; i += kLanes) {
      const Floats x = load(logits + i), size = x >= kLowest ? measure(x) : Floats{};
      store(sizes + i, size);
      lowest = size > 0 ? (x < lowest ? x : lowest) : lowest;
    }
    for (int lane = 0; lane < kLanes; ++lane) origin_ = std::min(origin_, lowest[lane]);
    width_ = (row.largest() - origin_) / (kBins - 1);
    if (!std::isnormal(width_)) return;
    fill(logits, sizes);
    for (int bin = 0; bin < kBins; bin += kLanes) {
      const Floats numbers = __builtin_convertvector(lane_numbers() + bin, Floats);
      store(terms_ + bin, measure(origin_ + numbers * width_));
    }
  }

  // Brackets the logit below which the row's measure is `left_out`. That is spread over many
  // tokens, whereas the measure above the cut may be in a few, which a sample would miss.
  Bracket bracket(double left_out) const {
    Bracket result;
    if (!std::isnormal(width_)) return result;
    double shortfall = left_out * kSize / vocab_, squares = 0;
    for (int edge = 1; edge < kBins; ++edge) {
      const double term = terms_[edge];  // No token below the edge measures more.
      shortfall -= sums_[edge - 1];
      squares += sums_[edge - 1] * term;
      if (shortfall * shortfall < kDeviations * kDeviations * (squares + term * term)) continue;
      (shortfall > 0 ? result.low : result.high) = origin_ + edge * width_;
      if (shortfall <= 0) break;
    }
    return result;
  }

 private:
  static constexpr int kBins = 256;
  static constexpr double kDeviations = 3.5;

  void fill(const float* logits, const float* sizes) {
    int32_t bins[kSize];
    for (int i = 0; i < kSize; i += kLanes) {
      const Floats place = clamp((load(logits + i) - origin_) / width_, 0, kBins - 1);
      const Ints bin = __builtin_convertvector(place, Ints);
      std::memcpy(bins + i, &bin, sizeof bin);
    }
    for (int i = 0; i < kSize; ++i) sums_[bins[i]] += sizes[i];
  }

  int64_t vocab_;
  float origin_ = kInfinity, width_;
  float sums_[kBins] = {}, terms_[kBins];
};
