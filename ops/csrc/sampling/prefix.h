// Finds where top-k and top-p cut a row, without sorting it.
//
// Both ask for the shortest prefix of the order whose measure reaches a budget: top-k counts tokens
// and top-p weighs them. One pass narrows the row to a few candidates, for quickselect to finish.
#pragma once

#include "bracket.h"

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
    if (floor > kLowest || row_.vocab() <= Sample::kSize) return select_from(floor);
    // The groups' maxima are a part of the row, so the row's prefix ends no later than theirs.
    const Gathered maxima = gather_maxima();
    if (holds_cut(maxima)) return select_from(select(maxima.candidates, measure_, budget_).value);
    const Gathered guess = gather_row(Sample(row_, measure_).bracket(total_ - budget_));
    return holds_cut(guess) ? select(guess.candidates, measure_, budget_) : select_from(kLowest);
  }

 private:
  struct Gathered {
    Candidates candidates;
    double measure;
  };

  bool holds_cut(const Gathered& gathered) const {
    const double before = gathered.candidates.before;
    return before < budget_ && before + gathered.measure >= budget_;
  }

  Prefix select_from(float floor) const {
    return select(gather_row({floor}).candidates, measure_, budget_);
  }

  // Collects the values inside a bracket, from the runs of `Size` that `for_runs` visits.
  template <int Size, class ForRuns>
  Gathered gather(Bracket bracket, ForRuns for_runs) const {
    const float low = bracket.low, high = bracket.high;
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
    return gather<kSumParts>({}, [&](auto body) INLINE_LAMBDA {
      for (int64_t i = 0; i < row_.groups(); i += kSumParts) body(i, row_.maxima() + i);
    });
  }

  Gathered gather_row(Bracket bracket) const {
    return gather<kGroupSize>(bracket, [&](auto body) INLINE_LAMBDA {
      row_.for_groups(bracket.low, body);
    });
  }

  const Row& row_;
  Measure measure_;
  double budget_, total_;
  float *values_, *spare_;
};
