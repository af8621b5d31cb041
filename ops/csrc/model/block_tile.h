// The inner loops for stored formats: a few rows against one strip, over a run of cells. Each
// vector of weights is unpacked once for all the rows, whose sums for a cell stay in registers.
#pragma once

#include "blocks.h"

// The cells of a run. Their scales are widened together, once for all of a chunk's tiles.
constexpr int kRunCells = 16;
// Two sums a row, as in `tile.h`. More rows on AVX-512 would add more build time than speed.
constexpr int kBlockTileRows = kLanes == 4 ? 3 : kLanes == 8 ? 6 : 8;
constexpr int64_t kCellsAhead = 8, kScalesAheadBytes = 2048;

// One row's activations for a cell, rounded to 8 bits.
template <int Bits>
struct CellInput {
  // Q6_K has a scale for each half of a cell.
  static constexpr int kSums = Bits == 6 ? 2 : 1;

  int8_t factors[LevelSum<Bits>::kPasses][kCellInputs];
  int32_t first[2];
  float scale, total;  // `total` is what an offset multiplies.

  INLINE void set(const float* x, int centre) {
    constexpr int kVectors = kCellInputs / kLanes;
    Floats values[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) values[v] = load(x + v * kLanes);
    Words levels[kVectors], sums[2] = {};
    scale = round_to_bytes(values, levels, 1e-20f);
    store_factors(factors, levels);
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v * kSums / kVectors] += levels[v];
    UNROLL for (int s = 0; s < kSums; ++s) first[s] = LevelSum<Bits>::first_of(sums[s], centre);
    if (kSums == 1) total = scale * int32_t(reduce(sums[0], kAdd));
  }
};

// FP8 keeps its activations in float32.
template <>
struct CellInput<kFloatBits> {
  float values[kCellInputs];

  INLINE void set(const float* x, int) { std::memcpy(values, x, sizeof values); }
};

// A strip's scales for a cell. `second` is the `later` or the `offset` of a `Scaling`.
struct CellScales {
  Floats scale[2], second[2];
};

struct BlockTile {
  const char* levels;  // The first cell's, in the first plane.
  int64_t plane_bytes, cell_bytes, cells;
  const CellScales* scales;
  const Float16* stored_scales;  // If each cell has just these, they serve in place of `scales`.
  bool has_offsets;
  const void* inputs;  // `[rows][kRunCells]`
  Pair* sums;          // `[rows]`, added to.
};

template <int Rows>
using TileSums = Floats[Rows][2];

template <int Bits>
INLINE void prefetch_planes(const char* cell, int64_t plane_bytes) {
  UNROLL for (int plane = 0; plane < Bits; ++plane, cell = opaque(cell + plane_bytes)) {
    UNROLL for (size_t line = 0; line < kPieceBytes; line += kCacheLine) prefetch(cell + line);
  }
}

// Gives the dot products of the quads that the cell's `s`th scale is for.
template <int Bits, int Rows>
INLINE void multiply_quads(const char* cell, int64_t plane_bytes, const CellInput<Bits>* inputs,
                           int s, Ints (&dots)[Rows][2]) {
  using Sum = LevelSum<Bits>;
  constexpr int kQuads = kCellQuads / CellInput<Bits>::kSums;
  const MaskTable* masks = opaque(&kMasks);
  UNROLL for (int q = s * kQuads; q < (s + 1) * kQuads; ++q) {
    Ints weights[2];
    cell = opaque(cell);  // Loading a vector again is cheaper than keeping it.
    if (Bits != 4 && Rows > 3) masks = opaque(masks);
    UNROLL for (int v = 0; v < 2; ++v) {
      weights[v] = Ints(Levels<Bits>::quad(q, cell + v * sizeof(Words), plane_bytes, masks));
    }
    UNROLL for (int pass = 0; pass < Sum::kPasses; ++pass) {
      UNROLL for (Ints& each : weights) each = in_register(weights_of_pass(each, pass));
      UNROLL for (int r = 0; r < Rows; ++r) {
        const CellInput<Bits>& input = inputs[r * kRunCells];
        const Ints factors = repeat<Ints, int32_t>(input.factors[pass] + 4 * q);
        UNROLL for (int v = 0; v < 2; ++v) {
          dots[r][v] = q == s * kQuads && pass == 0
                           ? Sum::start(input.first + s, weights[v], factors)
                           : Sum::add(dots[r][v], weights[v], factors);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (Ints& dot : dots[r]) dot = Sum::total(inputs[r * kRunCells].first + s, dot);
  }
}

template <int Bits, int Rows>
__attribute__((noinline)) void multiply_cells(const BlockTile& tile) {
  constexpr int kSums = CellInput<Bits>::kSums;
  const char* cell = tile.levels;
  const int64_t plane_bytes = tile.plane_bytes, cell_bytes = tile.cell_bytes;
  const auto* inputs = static_cast<const CellInput<Bits>*>(tile.inputs);
  const CellScales *scales = tile.scales, *end = scales + tile.cells;
  const Float16* stored = tile.stored_scales;
  for (; scales < end; ++scales, ++inputs, cell += cell_bytes) {
    prefetch_planes<Bits>(cell + kCellsAhead * cell_bytes, plane_bytes);
    UNROLL for (int s = 0; s < kSums; ++s) {
      Ints dots[Rows][2];
      inputs = opaque(inputs);
      multiply_quads<Bits, Rows>(cell, plane_bytes, inputs, s, dots);
      const Floats* widened = s ? scales->second : scales->scale;
      Pair weight_scale;
      if (kSums == 1 && stored) {
        weight_scale = {load(stored), load(stored + kLanes)};
        prefetch(stored + kScalesAheadBytes / sizeof *stored);
        stored += kStripWidth;
      } else {
        weight_scale = {widened[0], widened[1]};
      }
      TileSums<Rows> terms;
      UNROLL for (int v = 0; v < 2; ++v) {
        const Floats scale = v ? weight_scale.high : weight_scale.low;
        UNROLL for (int r = 0; r < Rows; ++r) terms[r][v] = in_register(scale_sum(dots[r][v], scale));
      }
      Pair* sums = opaque(tile.sums);  // The registers are full, so these stay in memory.
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats scale = splat(inputs[r * kRunCells].scale);
        terms[r][0] = in_register(madd(terms[r][0], scale, sums[r].low));
        terms[r][1] = in_register(madd(terms[r][1], scale, sums[r].high));
      }
      if (kSums == 1 && tile.has_offsets) {
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats total = splat(inputs[r * kRunCells].total);
          UNROLL for (int v = 0; v < 2; ++v) add_product(terms[r][v], scales->second[v], total);
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) sums[r] = {terms[r][0], terms[r][1]};
    }
  }
}

template <int Rows>
__attribute__((noinline)) void multiply_float_cells(const BlockTile& tile) {
  const auto* inputs = static_cast<const CellInput<kFloatBits>*>(tile.inputs);
  for (int64_t c = 0; c < tile.cells; ++c, ++inputs) {
    const char* piece = tile.levels + c * tile.cell_bytes;
    prefetch_planes<kCellQuads>(piece + kCellsAhead * tile.cell_bytes, tile.plane_bytes);
    TileSums<Rows> dots = {};
#pragma GCC unroll 1
    for (int first = 0; first < kCellInputs; first += 4, piece += tile.plane_bytes) {
      const auto* both = reinterpret_cast<const Float8Quad*>(piece);
      UNROLL for (int k = 0; k < 4; ++k) {
        const Floats weights[] = {load(both[0].values[k]), load(both[1].values[k])};
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats input = splat(inputs[r * kRunCells].values[first + k]);
          UNROLL for (int v = 0; v < 2; ++v) add_product(dots[r][v], weights[v], input);
        }
      }
    }
    const Pair scale = {tile.scales[c].scale[0] * 256.0f, tile.scales[c].scale[1] * 256.0f};
    Pair* sums = opaque(tile.sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r].low = madd(dots[r][0], scale.low, sums[r].low);
      sums[r].high = madd(dots[r][1], scale.high, sums[r].high);
    }
  }
}

template <int Bits>
void multiply_tile(const BlockTile& tile, int64_t rows) {
  with_constant<kBlockTileRows>(rows, [&](auto size) {
    if constexpr (Bits == kFloatBits) {
      multiply_float_cells<size()>(tile);
    } else {
      multiply_cells<Bits, size()>(tile);
    }
  });
}
