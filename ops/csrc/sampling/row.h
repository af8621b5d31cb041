// One row of logits. A single scan finds the largest logit of each group of 64 tokens, and all
// later work uses those to pass over the groups that cannot matter.
#pragma once

#include <memory>

#include "table.h"

constexpr int kGroupSize = 64;

class Row {
 public:
  Row(const Logits& logits, int64_t index)
      : data_(row_of(logits, index)), dtype_(logits.dtype), vocab_(logits.vocab) {}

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

  // Asks for the group that starts at the token `first`. A prefetch past the row is harmless.
  INLINE void prefetch_group(int64_t first) const {
    dtype_ == kFloat32 ? prefetch_group<float>(first) : prefetch_group<Float16>(first);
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
  // In bytes. The processor's own prefetching starts again at every page.
  static constexpr int kScanAhead = 8192;

  template <class T>
  INLINE void prefetch_group(int64_t first) const {
    UNROLL for (int i = 0; i < kGroupSize; i += kCacheLine / sizeof(T)) {
      __builtin_prefetch(as<T>() + first + i, 0, 2);
    }
  }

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
    Floats largest = splat(-kInfinity), sum = {};
    const auto reduce = [&](const auto* logits) INLINE_LAMBDA {
      Floats most = load(logits), part = most;
      UNROLL for (int i = kLanes; i < kGroupSize; i += kLanes) {
        const Floats x = load(logits + i);
        most = larger(most, x), part += x;
      }
      sum += part;
      return most;
    };
    const int64_t whole = vocab_ / kGroupSize, end = groups();
    for (int64_t base = 0; base < end; base += kLanes) {
      Floats vectors[kLanes];
      int lane = 0;
      for (const int count = std::min<int64_t>(kLanes, whole - base); lane < count; ++lane) {
        const int64_t first = (base + lane) * kGroupSize;
        prefetch_group<T>(first + kScanAhead / sizeof(T));
        vectors[lane] = reduce(as<T>() + first);
      }
      for (float buffer[kGroupSize]; lane < kLanes; ++lane) {
        vectors[lane] = base + lane < end ? reduce(group(base + lane, buffer)) : splat(-kInfinity);
      }
      const Floats most = largest_of_each(vectors);
      store(maxima() + base, most);
      largest = larger(largest, most);
    }
    // A NaN shows in the sum, which is cheaper than a test. So can an overflow, so look again.
    bool is_suspect = false;
    for (int lane = 0; lane < kLanes; ++lane) {
      largest_ = std::max(largest_, largest[lane]);
      is_suspect |= std::isnan(sum[lane]);
    }
    is_finite_ = largest_ < kInfinity && !(is_suspect && has_nan());
  }

  __attribute__((cold)) bool has_nan() const {
    float buffer[kGroupSize];
    for (int64_t index = 0; index < groups(); ++index) {
      const float* logits = group(index, buffer);
      if (std::any_of(logits, logits + kGroupSize, [](float x) { return x != x; })) return true;
    }
    return false;
  }

  const char* data_;
  Dtype dtype_;
  int64_t vocab_;
  std::unique_ptr<float[]> maxima_;
  float largest_ = -kInfinity;
  bool is_finite_ = true;
};
