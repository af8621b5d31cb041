// One row of logits. A single scan finds the largest logit of each group of 64 tokens, and all
// later work uses those to pass over the groups that cannot matter.
#pragma once

#include <memory>

#include "table.h"

constexpr int kGroupSize = 64;

class Row {
 public:
  Row(const Logits& logits, int64_t index)
      : data_(logits.row(index)), dtype_(logits.dtype), vocab_(logits.vocab) {}

  // Must come before any other call.
  void scan() {
    maxima_.reset(new float[round_up(groups(), kSumParts)]);
    std::fill(maxima() + groups(), maxima() + round_up(groups(), kSumParts), -kInfinity);
    with_float_type(dtype_, [&](auto type) { scan_as<decltype(type)>(); });
  }

  bool is_finite() const { return is_finite_; }  // No NaN and no +inf.
  bool is_good() const { return is_finite_ && largest_ > -kInfinity; }
  float largest() const { return largest_; }
  int64_t vocab() const { return vocab_; }
  int64_t groups() const { return ceil_div(vocab_, kGroupSize); }
  // Each group's largest logit, padded with -inf to a multiple of `kSumParts`.
  float* maxima() const { return maxima_.get(); }

  // Returns a group's logits as floats, padded with -inf: in place if it can, else in `buffer`.
  INLINE const float* group(int64_t index, float (&buffer)[kGroupSize]) const {
    const int64_t first = index * kGroupSize;
    if (__builtin_expect(dtype_ == kFloat32 && first + kGroupSize <= vocab_, true)) {
      return as<float>() + first;
    }
    if (dtype_ == kFloat32) widen(as<float>(), first, buffer);
    if (dtype_ == kBfloat16) widen(as<Bfloat16>(), first, buffer);
    if (dtype_ == kFloat16) widen(as<Float16>(), first, buffer);
    return buffer;
  }

  float operator[](int64_t token) const {
    float buffer[kGroupSize];
    return group(token / kGroupSize, buffer)[token % kGroupSize];
  }

  // Calls `body(first token, logits)` for each group that has a logit of at least `floor`.
  template <class Body>
  INLINE void for_groups(float floor, Body body) const {
    alignas(kCacheLine) float buffer[kGroupSize];
    for (int64_t base = 0, end = groups(); base < end; base += kLanes) {
      for_marked(at_least(load(maxima() + base), splat(floor)), [&](int lane) INLINE_LAMBDA {
        body((base + lane) * kGroupSize, group(base + lane, buffer));
      });
    }
  }

  // The id of the token that is `count`th, from 1, to have the finite logit `value`.
  int32_t find(float value, int64_t count = 1) const {
    int32_t found = 0;
    for_groups(value, [&](int64_t first, const float* logits) {
      for (int i = 0; i < kGroupSize && count > 0; i += kLanes) {
        const Floats x = load(logits + i);
        for_marked(at_least(x, splat(value)) & at_least(splat(value), x), [&](int lane) {
          if (--count == 0) found = first + i + lane;
        });
      }
    });
    return found;
  }

  int32_t argmax() const { return find(largest_); }

 private:
  template <class T>
  const T* as() const {
    return reinterpret_cast<const T*>(data_);
  }

  template <class T>
  INLINE void widen(const T* row, int64_t first, float* out) const {
    const int64_t count = vocab_ - first;
    if (count < kGroupSize) return widen_tail(row + first, count, out);
    UNROLL for (int i = 0; i < kGroupSize; i += kLanes) store(out + i, load(row + first + i));
  }

  template <class T>
  __attribute__((noinline, cold)) static void widen_tail(const T* from, int count, float* out) {
    for (int i = 0; i < count; i += kLanes) store(out + i, load_some(from + i, count - i));
    std::fill(out + count, out + kGroupSize, -kInfinity);
  }

  template <class T>
  void scan_as() {
    Floats largest = splat(-kInfinity);
    Ints not_a_number = {};
    const auto reduce = [&](const auto* logits) INLINE_LAMBDA {
      Floats most = splat(-kInfinity);
      UNROLL for (int i = 0; i < kGroupSize; i += kLanes) {
        const Floats x = load(logits + i);
        not_a_number = x != x ? Ints{} - 1 : not_a_number;
        most = larger(most, x);
      }
      return most;
    };
    const auto whole = [&](int64_t index) INLINE_LAMBDA {
      return reduce(as<T>() + index * kGroupSize);
    };
    const auto partial = [&](int64_t index) {
      float buffer[kGroupSize];
      return index < groups() ? reduce(group(index, buffer)) : splat(-kInfinity);
    };
    for (int64_t base = 0, end = groups(); base < end; base += kLanes) {
      const bool is_whole = (base + kLanes) * kGroupSize <= vocab_;
      const Floats most = is_whole ? largest_of_each(base, whole) : largest_of_each(base, partial);
      store(maxima() + base, most);
      largest = larger(largest, most);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      largest_ = std::max(largest_, largest[lane]);
      is_finite_ &= !not_a_number[lane] && largest[lane] < kInfinity;
    }
  }

  const char* data_;
  Dtype dtype_;
  int64_t vocab_;
  std::unique_ptr<float[]> maxima_;
  float largest_ = -kInfinity;
  bool is_finite_ = true;
};
