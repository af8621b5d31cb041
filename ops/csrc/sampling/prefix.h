// Finds where top-k and top-p cut a row, without sorting it.
//
// Both ask for the shortest prefix of the order whose measure reaches a budget: top-k counts tokens
// and top-p weighs them. One pass narrows the row to a few candidates, and quickselect does the rest.
#pragma once

#include <optional>

#include "row.h"

struct Prefix {
  float value;      // The logit of its last token.
  int64_t ties;     // How many tokens with that logit it holds...
  bool splits_tie;  // ...and whether it leaves any out.
  double reached;   // Its measure.
};

// The measure of top-k.
struct Count {
  INLINE Floats operator()(Floats) const { return splat(1); }
};

// Finite logits in scratch memory, and the measure of those that come before them all.
struct Candidates {
  float *values, *spare;
  int64_t size;
  double before;
};

// Quickselect, which uses up the candidates. If they fall short of the budget, it takes them all.
template <class Measure>
Prefix select(Candidates candidates, Measure measure, double budget) {
  auto [values, spare, size, before] = candidates;
  for (uint32_t state = 1;;) {
    const auto any = [&, values = values, size = size] {
      state = state * 1664525 + 1013904223;
      return values[uint64_t{state} * size >> 32];
    };
    const float a = any(), b = any(), pivot = std::clamp(any(), std::min(a, b), std::max(a, b));
    std::fill_n(values + size, kSumParts, NAN);  // NaN falls on neither side.
    float *higher = spare, *lower = values;
    Sum sum;
    for (const float* from = values; from < values + size; from += kSumParts) {
      sum.add<kSumParts>([&](int i) INLINE_LAMBDA {
        const Floats x = load(from + i);
        const unsigned up = at_least(x, splat(pivot)), down = at_least(splat(pivot), x);
        higher = append(higher, x, up & ~down);
        lower = append(lower, x, down & ~up);
        return x > pivot ? measure(x) : Floats{};
      });
    }
    const double above = before + sum.total(), each = measure(splat(pivot))[0];
    const int64_t ties = size - (higher - spare) - (lower - values);
    if (above >= budget) {
      size = higher - spare;
      std::swap(values, spare);
    } else if (above + ties * each < budget && lower > values) {
      size = lower - values;
      before = above + ties * each;
    } else {
      const int64_t kept = std::min<double>(ties, std::ceil((budget - above) / each));
      return {pivot, kept, kept < ties, above + kept * each};
    }
  }
}

template <class Measure>
class PrefixSearch {
 public:
  // `total` is about the measure of the whole row, which must be good. It only guides the search.
  PrefixSearch(const Row& row, Measure measure, double budget, double total)
      : row_(row), measure_(measure), budget_(budget), total_(total) {
    static thread_local Scratch scratch;
    const int64_t room = row.groups() * kGroupSize + 2 * kSumParts;
    values_ = scratch.get<float>(2 * room);
    spare_ = values_ + room;
  }

  // `floor` is a logit that the prefix is known to end by, if there is one.
  Prefix run(float floor = kLowest) const {
    if (floor > kLowest) return *search(floor, kInfinity, true);
    // The groups' maxima are a part of the row, so the row's prefix ends no later than theirs.
    const auto [maxima, held] = gather_maxima();
    if (held >= budget_) return *search(select(maxima, measure_, budget_).value, kInfinity, true);
    const auto [low, high] = guess_range();
    if (const auto prefix = search(low, high, false)) return *prefix;
    return *search(kLowest, kInfinity, true);
  }

 private:
  static constexpr int64_t kSampleSize = 1024;

  struct Gathered {
    Candidates candidates;
    double measure;
  };

  // Collects the values from `low` to `high`, of the runs of `Size` that `for_runs` visits.
  template <int Size, class ForRuns>
  Gathered gather(float low, float high, ForRuns for_runs) const {
    const Measure measure = measure_;
    float* end = values_;
    Sum above;
    for_runs([&](int64_t, const float* run) INLINE_LAMBDA {
      above.add<Size>([&](int i) INLINE_LAMBDA {
        const Floats x = load(run + i);
        end = append(end, x, at_least(x, splat(low)) & at_least(splat(high), x));
        return high == kInfinity ? Floats{} : x > high ? measure(x) : Floats{};
      });
    });
    std::fill_n(end, kSumParts, -kInfinity);
    Sum inside;
    for (const float* from = values_; from < end; from += kSumParts) {
      inside.add<kSumParts>([&](int i) INLINE_LAMBDA {
        const Floats x = load(from + i);
        return x >= low ? measure(x) : Floats{};
      });
    }
    return {{values_, spare_, end - values_, above.total()}, inside.total()};
  }

  Gathered gather_maxima() const {
    return gather<kSumParts>(kLowest, kInfinity, [&](auto body) INLINE_LAMBDA {
      for (int64_t i = 0; i < row_.groups(); i += kSumParts) body(i, row_.maxima() + i);
    });
  }

  // Looks between two logits. Unless the range is known to be right, it may find nothing.
  std::optional<Prefix> search(float low, float high, bool is_known) const {
    const auto [found, inside] = gather<kGroupSize>(
        low, high, [&](auto body) INLINE_LAMBDA { row_.for_groups(low, body); });
    const bool is_inside = found.before < budget_ && found.before + inside >= budget_;
    if (!is_known && !is_inside) return std::nullopt;
    return select(found, measure_, budget_);
  }

  // Brackets the cut from a sample of the row. It goes by the measure that the cut leaves out,
  // which is spread over many tokens, whereas a sample would miss the few largest.
  std::pair<float, float> guess_range() const;

  const Row& row_;
  Measure measure_;
  double budget_, total_;
  float *values_, *spare_;
};

template <class Measure>
std::pair<float, float> PrefixSearch<Measure>::guess_range() const {
  constexpr int kBins = 256;
  constexpr double kDeviations = 4;
  const int64_t runs = kSampleSize / kSumParts, step = row_.groups() / runs;
  if (step < 1) return {kLowest, kInfinity};

  float sample[kSampleSize], measures[kSampleSize], buffer[kGroupSize];
  for (int64_t run = 0; run < runs; ++run) {
    const float* logits = row_.group(run * row_.groups() / runs, buffer);
    std::copy_n(logits, kSumParts, sample + run * kSumParts);
  }
  Floats lowest = splat(row_.largest());
  for (int i = 0; i < kSampleSize; i += kLanes) {
    const Floats x = load(sample + i), size = x >= kLowest ? measure_(x) : Floats{};
    store(measures + i, size);
    lowest = size > 0 && x < lowest ? x : lowest;
  }
  float origin = row_.largest();
  for (int lane = 0; lane < kLanes; ++lane) origin = std::min(origin, lowest[lane]);
  const float width = (row_.largest() - origin) / (kBins - 1);
  if (!std::isnormal(width)) return {kLowest, kInfinity};

  int32_t bins[kSampleSize];
  for (int i = 0; i < kSampleSize; i += kLanes) {
    const Floats place = clamp((load(sample + i) - origin) / width, 0, kBins - 1);
    const Ints bin = __builtin_convertvector(place, Ints);
    std::memcpy(bins + i, &bin, sizeof bin);
  }
  float sums[kBins] = {};
  for (int i = 0; i < kSampleSize; ++i) sums[bins[i]] += measures[i];

  const double wanted = (total_ - budget_) * kSampleSize / row_.vocab();
  const auto bin_at = [&](double share) {
    int bin = 0;
    for (double sum = sums[0]; sum < share && bin < kBins - 1;) sum += sums[++bin];
    return bin;
  };
  // No term of the sample's sum exceeds the measure at the cut, which bounds its variance.
  const double term = measure_(splat(origin + bin_at(wanted) * width))[0];
  const double margin = kDeviations * std::sqrt(std::max(wanted, term) * term);
  const int first = bin_at(wanted - margin), last = bin_at(wanted + margin) + 1;
  return {first ? origin + first * width : kLowest, origin + last * width};
}
