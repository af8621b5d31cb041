// The inner loops of `linear`: a few rows against one strip, over a run of steps.
#pragma once

#include "matrix.h"

// Two sums a row, and four registers for weights, an input and a mask.
constexpr int kTileRows = (kRegisters - 4) / 2;

template <class Format>
struct Tile {
  const Layout<Format>& layout;
  int64_t first, steps;                  // The cells to multiply, by `Layout::index`.
  const typename Format::Input* inputs;  // `[steps][rows]`
  Pair* sums;                            // `[rows]`, added to.
  // Each step prefetches a cell of every plane, at a byte offset that advances by `ahead_stride`.
  int64_t ahead, ahead_stride;
};

template <class Cell>
INLINE void prefetch_cell(const char* address) {
  UNROLL for (size_t line = 0; line < sizeof(Cell); line += kCacheLine) prefetch(address + line);
}

// Calls `body(plane, cell)` for one step's cells, and prefetches those at `ahead`.
template <class Format, class Body>
INLINE void for_each_cell(const Layout<Format>& layout, int64_t index, int64_t ahead, Body body) {
  using Cell = typename Format::Cell;
  const char* cell = layout.data + index * sizeof(Cell);
  const int64_t distance = ahead - index * sizeof(Cell);
  // Unrolling all of int8's larger cells would only add to the build time.
  constexpr int kUnrolled = std::is_same_v<Format, Int8Format> ? kPlanes / 2 : kPlanes;
#pragma GCC unroll 1
  for (int first = 0; first < kPlanes; first += kUnrolled) {
    UNROLL for (int plane = 0; plane < kUnrolled; ++plane) {
      prefetch_cell<Cell>(cell + distance);
      body(first + plane, *reinterpret_cast<const Cell*>(cell));
      cell = opaque(cell + layout.plane_bytes);  // One register serves every plane.
    }
  }
}

template <int Rows, class T>
__attribute__((noinline)) void multiply(const Tile<FloatFormat<T>>& tile) {
  const auto layout = tile.layout;
  Floats low[Rows], high[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) low[r] = tile.sums[r].low, high[r] = tile.sums[r].high;
  for (int64_t step = 0; step < tile.steps; ++step) {
    const auto* inputs = tile.inputs + step * Rows;
    const int64_t ahead = tile.ahead + step * tile.ahead_stride;
    for_each_cell(layout, tile.first + step, ahead, [&](int k, const auto& cell) INLINE_LAMBDA {
      const Pair weights = cell.widen();
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats input = splat(inputs[r].values[k]);
        add_product(low[r], weights.low, input);
        add_product(high[r], weights.high, input);
      }
    });
  }
  UNROLL for (int r = 0; r < Rows; ++r) tile.sums[r] = {low[r], high[r]};
}

// An integer sum that started from `kRounderBits` reads as the float `kRounder + sum`, so one
// fused multiply-add both converts and scales it.
INLINE Floats scale_sum(Ints sum, Floats scale) {
  if constexpr (!kFusedMadd) return (Floats(sum) - kRounder) * scale;
  return madd(Floats(sum), scale, scale * -kRounder);
}

template <int Rows>
__attribute__((noinline)) void multiply(const Tile<Int8Format>& tile) {
  const auto [shared_layout, first, steps, all_inputs, all_sums, first_ahead, ahead_stride] = tile;
  const auto layout = shared_layout;
  for (int64_t step = 0; step < steps; ++step) {
    const auto* inputs = all_inputs + step * Rows;
    const int64_t ahead = first_ahead + step * ahead_stride;
    Ints low[Rows], high[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) low[r] = high[r] = Ints{} + inputs[r].first_sum;
    for_each_cell(layout, first + step, ahead, [&](int plane, const auto& cell) INLINE_LAMBDA {
      UNROLL for (int quad = 0; quad < Int8Format::kQuads; ++quad) {
        const auto weights = cell.quads[quad];
        const int k = 4 * (plane * Int8Format::kQuads + quad);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Ints input = Ints{} + read<int32_t>(inputs[r].values + k);
          low[r] = dot_bytes(weights.low, input, low[r]);
          high[r] = dot_bytes(weights.high, input, high[r]);
        }
      }
    });
    prefetch(layout.scales() + ahead / sizeof(Int8Format::Cell));
    const Pair scale = layout.scales()[first + step].widen();
    Pair* sums = opaque(all_sums);  // The registers are full, so these stay in memory.
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats input_scale = splat(inputs[r].scale);
      sums[r].low = madd(scale_sum(low[r], scale.low), input_scale, sums[r].low);
      sums[r].high = madd(scale_sum(high[r], scale.high), input_scale, sums[r].high);
    }
  }
}
