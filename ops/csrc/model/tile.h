// The inner loops of `linear`: a few rows against one strip, over a run of steps.
#pragma once

#include <cstddef>

#include "matrix.h"
#ifdef SPECSTEP_OPT_IN
#include "model/instructions.h"
#endif

// Two sums a row, and four registers for weights, an input and a mask.
constexpr int kTileRows = (kRegisters - 4) / 2;

// Twins are rows 2n and 2n + 1 of a tile. Their inputs alternate every 32 bits, so one load gives
// the even lanes one's and the odd lanes the other's. That vector meets the weights as they are,
// for the first sums, and with neighbouring lanes swapped, for the second. The swapped weights
// take the registers of a row, so a full tile has no twins.
template <class Format>
constexpr bool has_twin(int64_t row, int64_t rows) {
  return Format::kTwins && rows < kTileRows && (row | 1) < rows;
}

INLINE Pair swapped(Pair pair) { return {partners(pair.low, 1), partners(pair.high, 1)}; }

// Picks one row's sums out of its tile's.
template <class Format>
INLINE Pair own_sums(const Pair* sums, int64_t row, int64_t rows) {
  if (!has_twin<Format>(row, rows)) return sums[row];
  const Ints in_first = (lane_numbers() & 1) == int32_t(row & 1);
  const Pair first = sums[row & ~1], second = swapped(sums[row | 1]);
  return {in_first ? first.low : second.low, in_first ? first.high : second.high};
}

// Writes one row's input among those of its tile for a step.
template <class Format>
INLINE void place_input(const typename Format::Input& input, int64_t row, int64_t rows,
                        typename Format::Input* inputs) {
  if (!has_twin<Format>(row, rows)) return void(inputs[row] = input);
  const char* from = reinterpret_cast<const char*>(&input);
  char* to = reinterpret_cast<char*>(inputs + (row & ~1)) + 4 * (row & 1);
  UNROLL for (size_t at = 0; at < sizeof input; at += 4) std::memcpy(to + 2 * at, from + at, 4);
}

template <class Format>
struct Tile {
  const Layout<Format>& layout;
  int64_t first, steps;                  // The cells to multiply, by `Layout::index`.
  const typename Format::Input* inputs;  // `[steps][rows]`
  Pair* sums;                            // `[rows]`, added to.
  // Each step prefetches a cell of every plane, at a byte offset that advances by `ahead_stride`.
  int64_t ahead, ahead_stride;

  int64_t ahead_of(int64_t step) const { return ahead + step * ahead_stride; }
};

template <class Cell>
INLINE void prefetch_cell(const char* address) {
  UNROLL for (size_t line = 0; line < sizeof(Cell); line += kCacheLine) prefetch(address + line);
}

// Calls `body(plane, cell)` for one step's cells, and prefetches those at `ahead`.
template <class Format, class Body>
INLINE void for_each_cell(const Layout<Format>& layout, int64_t index, int64_t ahead, Body body) {
  using Cell = typename Format::Cell;
  const char* cell = reinterpret_cast<const char*>(&layout.at(0, index));
  const int64_t distance = (ahead - index * sizeof(Cell)) * layout.spacing;
  // Unrolling all the cells of a deep step would only add to the build time.
  constexpr int kPlanes = Format::kPlanes, kUnrolled = Format::kDepth > kPlanes ? 4 : kPlanes;
#pragma GCC unroll 1
  for (int first = 0; first < kPlanes; first += kUnrolled) {
    UNROLL for (int plane = 0; plane < kUnrolled; ++plane) {
      prefetch_cell<Cell>(cell + distance);
      body(first + plane, *reinterpret_cast<const Cell*>(cell));
      cell = opaque(cell + layout.plane_bytes);  // One register serves every plane.
    }
  }
}

template <int Rows, class Format>
__attribute__((noinline)) void multiply(const Tile<Format>& tile) {
  const auto layout = tile.layout;
  Floats low[Rows], high[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) low[r] = tile.sums[r].low, high[r] = tile.sums[r].high;
  for (int64_t step = 0; step < tile.steps; ++step) {
    const auto* inputs = tile.inputs + step * Rows;
    const int64_t ahead = tile.ahead_of(step);
    for_each_cell(layout, tile.first + step, ahead, [&](int k, const auto& cell) INLINE_LAMBDA {
      const auto weights = Format::weights(cell);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const auto input = Format::spread(inputs[r], k);
        add_product(low[r], weights.low, input);
        add_product(high[r], weights.high, input);
      }
    });
  }
  UNROLL for (int r = 0; r < Rows; ++r) tile.sums[r] = {low[r], high[r]};
}

INLINE void add_scaled(Pair& sums, Ints low, Ints high, Pair weight_scale, Floats input_scale) {
  sums.low = madd(scale_sum(low, weight_scale.low), input_scale, sums.low);
  sums.high = madd(scale_sum(high, weight_scale.high), input_scale, sums.high);
}

// Repeats the 32 bits at `offset` in a row's input, by turns with its twin's.
template <class Vector, int Rows>
INLINE Vector spread(const Int8Format::Input* inputs, int row, int offset) {
  const auto bytes = [&](int r) INLINE_LAMBDA { return reinterpret_cast<const char*>(inputs + r); };
  if (!has_twin<Int8Format>(row, Rows)) return repeat<Vector, uint32_t>(bytes(row) + offset);
  return repeat<Vector, uint64_t>(bytes(row & ~1) + 2 * offset);
}

template <int Rows>
__attribute__((noinline)) void multiply(const Tile<Int8Format>& tile) {
  using Input = Int8Format::Input;
  constexpr int kForms = has_twin<Int8Format>(0, Rows) ? 2 : 1;  // Straight, and swapped.
  const auto [shared_layout, first, steps, all_inputs, all_sums, first_ahead, ahead_stride] = tile;
  const auto layout = shared_layout;
  for (int64_t step = 0; step < steps; ++step) {
    const Input* inputs = all_inputs + step * Rows;
    const int64_t ahead = first_ahead + step * ahead_stride;
    Ints low[Rows], high[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) {
      low[r] = high[r] = spread<Ints, Rows>(inputs, r, offsetof(Input, first_sum));
    }
    for_each_cell(layout, first + step, ahead, [&](int plane, const auto& cell) INLINE_LAMBDA {
      UNROLL for (int quad = 0; quad < Int8Format::kQuads; ++quad) {
        auto [lows, highs] = cell.quads[quad];
        UNROLL for (int pass = 0; pass < kBytePasses; ++pass) {
          lows = weights_of_pass(lows, pass), highs = weights_of_pass(highs, pass);
          if (kForms == 2 || !kHasVnni) lows = in_register(lows), highs = in_register(highs);
          const Ints low_forms[] = {lows, partners(lows, 1)};
          const Ints high_forms[] = {highs, partners(highs, 1)};
          const int offset = pass * Int8Format::kDepth + 4 * (plane * Int8Format::kQuads + quad);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Ints input = spread<Ints, Rows>(inputs, r, offset);
            low[r] = dot_bytes(low_forms[r % kForms], input, low[r]);
            high[r] = dot_bytes(high_forms[r % kForms], input, high[r]);
          }
        }
      }
    });
    prefetch(layout.scales() + ahead / sizeof(Int8Format::Cell));
    const Pair straight = layout.scales()[first + step].widen();
    Pair* sums = opaque(all_sums);  // The registers are full, so these stay in memory.
    UNROLL for (int form = 0; form < kForms; ++form) {
      const Pair scale = form ? swapped(straight) : straight;
      UNROLL for (int r = form; r < Rows; r += kForms) {
        const Floats input_scale = spread<Floats, Rows>(inputs, r, offsetof(Input, scale));
        add_scaled(sums[r], low[r], high[r], scale, input_scale);
      }
    }
  }
}

// Tiles part rows only at multiples of this. They may touch inputs and sums up to the next one.
template <class Format>
constexpr int kUnitRows = Format::kTwins ? 2 : 1;

// The most rows that `multiply_rows` takes.
template <class Format>
constexpr int kMostRows = kTileRows;

template <class Format>
INLINE void multiply_rows(const Tile<Format>& tile, int64_t rows) {
  with_constant<kTileRows>(rows, [&](auto size) { multiply<size()>(tile); });
}
