// The inner loops for stored formats. A cell's weights are unpacked into registers once, and stay
// there while every row passes by. The rows' sums stay in the first-level cache.
#pragma once

#include "blocks.h"

// The vectors of columns that are unpacked at once.
constexpr int kCellVectors = kRegisters / 16;
constexpr int64_t kAheadBytes = 16 << 10;

// One row's activations for a cell, rounded to 8 bits. Each has a cache line to itself.
struct alignas(kCacheLine) ByteInput {
  int8_t values[kCellInputs];
  int32_t first_sum, first_half_sums[2];  // What the integer sums start from.
  float scale, total;                     // `total` is what an offset multiplies.

  INLINE void set(const float* x, int centre) {
    constexpr int kVectors = kCellInputs / kLanes;
    // Compared as integers, NaN is the largest size, so it reaches the scale and the row's output.
    Ints sizes = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      sizes = kLarger(sizes, Ints(load(x + v * kLanes)) & 0x7fffffff);
    }
    const float largest = std::max(bit_cast<float>(reduce(sizes, kLarger)), 1e-20f);
    const Floats inverse = splat(127 / largest);
    Words sums = {};  // The later half's sum lies in the upper 16 bits.
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words levels = Words(load(x + v * kLanes) * inverse + kRounder) - kRounderBits;
      store_low_bytes(values + v * kLanes, levels);
      sums += 2 * v < kVectors ? levels : levels << 16;
    }
    const uint32_t both = reduce(sums, kAdd);
    const int32_t early = int16_t(both), late = int16_t((both - early) >> 16);
    first_sum = kRounderBits - centre * (early + late);
    first_half_sums[0] = kRounderBits - centre * early;
    first_half_sums[1] = kRounderBits - centre * late;
    scale = largest * (1.0f / 127);
    total = scale * (early + late);
  }
};

struct alignas(kCacheLine) FloatInput {
  float values[kCellInputs];

  INLINE void set(const float* x, int) { std::memcpy(values, x, sizeof values); }
};

// Some columns' weights for a cell, unpacked.
template <class Format>
struct Unpacked {
  using Input = ByteInput;
  using Scales = typename Format::Scales;
  static constexpr int kCentre = Format::kCentre;

  Words quads[kCellVectors][kCellQuads];
  Scaling scalings[kCellVectors];

  // `sums` has two vectors for each row.
  INLINE void multiply(const typename Format::Half* halves, const Input* inputs, int64_t rows,
                       Floats* sums) {
    UNROLL for (int v = 0; v < kCellVectors; ++v) halves[v].unpack(quads[v]);
    const Input* end = inputs + rows;
    do {
      multiply_row(*inputs, sums);
      sums += 2;
    } while (++inputs < end);
  }

 private:
  INLINE void multiply_row(const Input& input, Floats* sums) const {
    constexpr int kRuns = Scales::kHasTwo ? 2 : 1, kRunQuads = kCellQuads / kRuns;
    Floats scaled[kCellVectors];
    UNROLL for (int run = 0; run < kRuns; ++run) {
      LevelSum<Format::kBits> dots[kCellVectors];
      const int32_t* first = kRuns == 1 ? &input.first_sum : input.first_half_sums + run;
      UNROLL for (auto& dot : dots) dot.start(repeat<Ints, int32_t>(first));
      UNROLL for (int place = 0; place < kRunQuads; ++place) {
        const int q = run * kRunQuads + place;
        const Ints quad = repeat<Ints, int32_t>(input.values + 4 * q);
        UNROLL for (int v = 0; v < kCellVectors; ++v) dots[v].add(place, Ints(quads[v][q]), quad);
      }
      UNROLL for (int v = 0; v < kCellVectors; ++v) {
        const Ints dot = dots[v].total();
        scaled[v] = run == 0 ? scale_sum(dot, scalings[v].scale)
                             : madd(Floats(dot) - kRounder, scalings[v].later, scaled[v]);
      }
    }
    UNROLL for (int v = 0; v < kCellVectors; ++v) {
      const Floats sum =
          Scales::kHasOffset ? madd(scalings[v].offset, splat(input.total), sums[v]) : sums[v];
      sums[v] = madd(scaled[v], splat(input.scale), sum);
    }
  }
};

// FP8 keeps its activations in float32, and is unpacked a quarter of a cell at a time.
template <>
struct Unpacked<Float8Blocks> {
  using Input = FloatInput;
  static constexpr int kCentre = 0, kDepth = 8;

  Scaling scalings[kCellVectors];

  INLINE void multiply(const Float8s* halves, const Input* inputs, int64_t rows, Floats* sums) {
#pragma GCC unroll 1
    for (int first = 0; first < kCellInputs; first += kDepth) {
      Floats weights[kCellVectors][kDepth];
      UNROLL for (int v = 0; v < kCellVectors; ++v) {
        UNROLL for (int k = 0; k < kDepth; ++k) weights[v][k] = load(halves[v].values[first + k]);
      }
      for (int64_t r = 0; r < rows; ++r) {
        Floats dots[kCellVectors] = {};
        UNROLL for (int k = 0; k < kDepth; ++k) {
          const Floats input = splat(inputs[r].values[first + k]);
          UNROLL for (int v = 0; v < kCellVectors; ++v) add_product(dots[v], weights[v][k], input);
        }
        UNROLL for (int v = 0; v < kCellVectors; ++v) {
          sums[2 * r + v] = madd(dots[v], scalings[v].scale * 256.0f, sums[2 * r + v]);
        }
      }
    }
  }
};

// Adds a strip's products with `[cells][rows]` inputs to the rows' sums.
template <class Format>
void multiply_strip(const BlockLayout& shared_layout, int64_t strip, const void* all_inputs,
                    int64_t rows, Pair* sums) {
  using Half = typename Format::Half;
  constexpr int64_t kCellBytes = 2 * sizeof(Half);
  constexpr int64_t kRoundsAhead = ceil_div(kAheadBytes, BlockLayout::kPlanes * kCellBytes);
  const BlockLayout layout = shared_layout;
  const auto* inputs = static_cast<const typename Unpacked<Format>::Input*>(all_inputs);
  const int64_t ahead = kRoundsAhead * layout.round_bytes, end = (strip + 1) * layout.cells;
  const int64_t record_share = ceil_div(layout.record_bytes, layout.group_cells);
  const char* record = layout.record(strip, 0);
  for (int64_t number = strip * layout.cells; number < end; record += layout.record_bytes) {
    const typename Format::Scales scales(record, layout.scale_dtype);
    const int64_t count = std::min(layout.group_cells, end - number);
    for (int64_t c = 0; c < count; ++c, ++number, inputs += rows) {
      const char *cell = layout.cell(number), *later = opaque(cell + ahead);
      UNROLL for (int line = 0; line < kCellBytes; line += kCacheLine) prefetch_to_second_level(later + line);
      prefetch_to_second_level(record + kAheadBytes / 4 + c * record_share);
      if (Format::Scales::kHasTwo) prefetch_to_second_level(record + kAheadBytes / 4 + c * record_share + 32);
#pragma GCC unroll 1
      for (int first = 0; first < 2; first += kCellVectors) {
        Unpacked<Format> weights;
        UNROLL for (int v = 0; v < kCellVectors; ++v) {
          weights.scalings[v] = scales.at(c, (first + v) * kLanes);
        }
        weights.multiply(reinterpret_cast<const Half*>(cell) + first, inputs, rows,
                         reinterpret_cast<Floats*>(sums) + first);
      }
    }
  }
}
