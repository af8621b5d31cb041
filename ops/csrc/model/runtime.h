// Ranges, scratch memory, timing, and the steps from run-time values to template arguments.
#pragma once

#include <atomic>
#include <chrono>
#include <type_traits>
#include <vector>

#include "numerics.h"

// Calls `body` with a value of a floating-point type.
template <class Body>
void with_float_type(Dtype dtype, Body body) {
  if (dtype == kFloat32) return body(float{});
  if (dtype == kBfloat16) return body(Bfloat16{});
  body(Float16{});
}

// Calls `body` with `count`, from 1 to `Max`, as a compile-time constant.
template <int Max, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range shifted(int64_t by) const { return {begin + by, end + by}; }
  Range overlap(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Cuts a range into the fewest pieces of at most `limit`, whose sizes differ by one at most.
class EvenSplit {
 public:
  EvenSplit(Range whole, int64_t limit)
      : begin_(whole.begin),
        count_(ceil_div(whole.size(), limit)),
        size_(count_ ? whole.size() / count_ : 0),
        longer_(whole.size() - size_ * count_) {}

  int64_t count() const { return count_; }
  Range operator[](int64_t piece) const { return {start(piece), start(piece + 1)}; }

 private:
  int64_t start(int64_t piece) const { return begin_ + piece * size_ + std::min(piece, longer_); }
  int64_t begin_, count_, size_, longer_;
};

// Aligned memory that grows to the largest request. Keep one in a `thread_local`.
class Scratch {
 public:
  template <class T>
  bool holds(int64_t count) const {
    return count * sizeof(T) <= lines_.size() * sizeof(Line);
  }

  template <class T>
  T* get(int64_t count) {
    // A quarter to spare, since a growing sequence asks for a little more each time.
    if (!holds<T>(count)) lines_ = std::vector<Line>(count * sizeof(T) / sizeof(Line) * 5 / 4 + 1);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// Adds its lifetime to the total that `native_seconds` reports.
class KernelTimer {
 public:
  static inline std::atomic<int64_t> total_nanoseconds{0};
  ~KernelTimer() { total_nanoseconds += std::chrono::nanoseconds(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};
