// What every layout's `linear` shares: the norm before it, and the bias, gate and residual after.
#pragma once

#include "matrix.h"
#include "team.h"

// The most that a thread fetches of the next matrix while it waits.
constexpr int64_t kHeadStartBytes = 256 << 10;
// A smaller share of the weights is not worth restarting the streams for.
constexpr int64_t kLeastClaimBytes = 128 << 10;

// The work of a call on its matrix, or on one part of a joined matrix.
struct Part {
  // A gate and an up projection of different layouts write the same columns, one after the other.
  enum Role { kOwnColumns, kGate, kUp };

  Part(const LinearCall& call, const Matrix& part, int64_t first_column, Role role)
      : matrix(part),
        rows(call.rows),
        norm_(call.norm),
        x_(call.x),
        residual_(call.residual && role != kGate ? call.residual + first_column : nullptr),
        out_(call.out + first_column),
        stride_(call.matrix.outputs),
        role_(role) {}

  // Gives a row's inputs, and zeros up to `padded`. They last until the thread's next such call.
  const float* normed_row(int64_t row, int64_t padded) const {
    static thread_local Scratch scratch;
    const int64_t size = matrix.inputs;
    const float* x = x_ + row * size;
    if (!norm_.weight && size == padded) return x;
    float* copy = scratch.get<float>(padded);
    if (norm_.weight) {
      apply_norm(norm_, x, copy);
    } else {
      std::copy_n(x, size, copy);
    }
    std::fill(copy + size, copy + padded, 0.0f);
    return copy;
  }

  // Each row's results lie in a line of their own, which no hardware prefetcher foresees.
  void prefetch_outputs(int64_t strip, Range some_rows) const {
    const int64_t width = outputs_per_strip(matrix);
    for (int64_t row = some_rows.begin; row < some_rows.end; ++row) {
      for (int64_t column = 0; column < width; column += kCacheLine / sizeof(float)) {
        const int64_t at = row * stride_ + strip * width + column;
        prefetch(out_ + at);
        if (residual_) prefetch(residual_ + at);
      }
    }
  }

  // Finishes a strip. `sums(r)` gives the `Pair` of the `r`th of the rows.
  template <class Sums>
  void write(int64_t strip, Range some_rows, Sums sums) const {
    const int64_t column = strip * outputs_per_strip(matrix), left = matrix.outputs - column;
    const bool gated = matrix.gated;
    Pair bias = {Floats{}, Floats{}};
    if (const float* values = matrix.bias) {
      bias.low = load_some(values + column, left);
      bias.high = gated ? load_some(values + matrix.outputs + column, left)
                        : load_some(values + column + kLanes, left - kLanes);
    }
    int64_t at = some_rows.begin * stride_ + column;
    for (int64_t r = 0; r < some_rows.size(); ++r, at += stride_) {
      const Pair sum = sums(r);
      const Floats low = sum.low + bias.low, high = sum.high + bias.high;
      store(at, gated ? silu(low) * high : low, left);
      if (!gated) store(at + kLanes, high, left - kLanes);
    }
  }

  const Matrix& matrix;
  const int64_t rows;

 private:
  __attribute__((noinline)) static Floats gate(Role role, Floats value, const float* out,
                                               int64_t count) {
    return role == kGate ? silu(value) : load_some(out, count) * value;
  }

  INLINE void store(int64_t at, Floats value, int64_t count) const {
    if (role_ != kOwnColumns) value = gate(role_, value, out_ + at, count);
    store_some(out_ + at, residual_ ? value + load_some(residual_ + at, count) : value, count);
  }

  const Norm& norm_;
  const float *x_, *residual_;
  float* out_;
  int64_t stride_;
  Role role_;
};
