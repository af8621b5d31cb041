// The inner loops of `linear` on AMX, whose registers are matrices of 16 rows of 64 bytes.
// A register of weights takes one vector from each plane. Rows go in blocks of 16, two at a time.
// A last block that is short reads on into whatever follows, and those rows' sums are not used.
#pragma once

#include "convert.h"
#include "tile.h"

// An activation is the sum of two bfloat16 values, which together hold 16 of its 24 bits.
struct AmxPairFormat : PairFormat {
  struct Input {
    Bfloat16 parts[2][kDepth];
  };
};

constexpr int kAmxRows = 16;
template <>
inline constexpr int kUnitRows<AmxPairFormat> = kAmxRows;
template <>
inline constexpr int kUnitRows<AmxInt8Format> = kAmxRows;
template <>
inline constexpr int kMostRows<AmxPairFormat> = 2 * kAmxRows;
template <>
inline constexpr int kMostRows<AmxInt8Format> = 2 * kAmxRows;

INLINE void convert(const float* x, AmxPairFormat::Input& input) {
  for (int k = 0; k < PairFormat::kDepth; ++k) {
    narrow(x[k], input.parts[0][k]);
    narrow(x[k] - bit_cast<float>(uint32_t{input.parts[0][k].bits} << 16), input.parts[1][k]);
  }
}

// One thread's registers, all at full size. Their shapes last for one `linear`, since PyTorch may
// set its own on the same thread before the next.
class AmxRegisters {
 public:
  static constexpr int kLowWeights = 6, kHighWeights = 7;
  // Those of a block of rows.
  template <int Block>
  struct Of {
    static constexpr int kFirstRow = Block * kAmxRows;
    static constexpr int kLowSums = 3 * Block, kHighSums = kLowSums + 1, kInputs = kLowSums + 2;
  };

  static void prepare() {
    if (is_prepared_) return;
    Shapes shapes = {};
    shapes.palette = 1;
    std::fill_n(shapes.rows, 8, kAmxRows), std::fill_n(shapes.row_bytes, 8, sizeof(Words));
    amx_configure(&shapes);
    is_prepared_ = true;
  }

  static void release() {
    if (is_prepared_) amx_release();
    is_prepared_ = false;
  }

  // `weights` has a `low` and a `high` in the first plane.
  template <class Weights>
  static INLINE void load_weights(const Weights& weights, int64_t plane_bytes) {
    amx_load<kLowWeights>(&weights.low, plane_bytes);
    amx_load<kHighWeights>(&weights.high, plane_bytes);
  }

  template <class Body>
  static INLINE void for_each_block(int64_t rows, Body body) {
    body(Of<0>{});
    if (rows > kAmxRows) body(Of<1>{});
  }

 private:
  // What `ldtilecfg` reads.
  struct alignas(kCacheLine) Shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static inline thread_local bool is_prepared_ = false;
};

// Fetches a step's part of what lies ahead, each line once: AMX's steps are too short for more.
template <class Format>
INLINE void prefetch_ahead(const Tile<Format>& tile, int64_t step) {
  const int64_t begin = tile.ahead_of(step), end = begin + tile.ahead_stride;
  for (int64_t at = round_up(begin, kCacheLine); at < end; at += kCacheLine) {
    tile.layout.for_each_line(at, [](const char* line) { prefetch(line); });
  }
}

inline void multiply_rows(const Tile<AmxPairFormat>& tile, int64_t rows) {
  using R = AmxRegisters;
  R::prepare();
  R::for_each_block(rows, [&](auto block) INLINE_LAMBDA {
    using B = decltype(block);
    amx_load<B::kLowSums>(&tile.sums[B::kFirstRow].low, sizeof(Pair));
    amx_load<B::kHighSums>(&tile.sums[B::kFirstRow].high, sizeof(Pair));
  });
  for (int64_t step = 0; step < tile.steps; ++step) {
    prefetch_ahead(tile, step);
    R::load_weights(tile.layout.at(0, tile.first + step), tile.layout.plane_bytes);
    const auto* inputs = tile.inputs + step * rows;
    UNROLL for (int part = 0; part < 2; ++part) {
      R::for_each_block(rows, [&](auto block) INLINE_LAMBDA {
        using B = decltype(block);
        amx_load<B::kInputs>(inputs[B::kFirstRow].parts[part], sizeof *inputs);
        amx_dot_pairs<B::kLowSums, B::kInputs, R::kLowWeights>();
        amx_dot_pairs<B::kHighSums, B::kInputs, R::kHighWeights>();
      });
    }
  }
  R::for_each_block(rows, [&](auto block) INLINE_LAMBDA {
    using B = decltype(block);
    amx_store<B::kLowSums>(&tile.sums[B::kFirstRow].low, sizeof(Pair));
    amx_store<B::kHighSums>(&tile.sums[B::kFirstRow].high, sizeof(Pair));
  });
}

// Integer sums are exact, and are scaled as on the other paths, so the bits are theirs. A step's
// sums are scaled while the next step's are multiplied.
inline void multiply_rows(const Tile<AmxInt8Format>& tile, int64_t rows) {
  using R = AmxRegisters;
  R::prepare();
  Ints low[2 * kAmxRows], high[2 * kAmxRows];
  const auto multiply = [&](int64_t step) INLINE_LAMBDA {
    const auto* inputs = tile.inputs + step * rows;
    prefetch_ahead(tile, step);
    prefetch(tile.layout.scales() + tile.ahead_of(step) / sizeof(AmxInt8Format::Cell));
    R::load_weights(tile.layout.at(0, tile.first + step).quads[0], tile.layout.plane_bytes);
    R::for_each_block(rows, [&](auto block) INLINE_LAMBDA {
      using B = decltype(block);
      amx_zero<B::kLowSums>(), amx_zero<B::kHighSums>();
      amx_load<B::kInputs>(inputs[B::kFirstRow].factors, sizeof *inputs);
      amx_dot_bytes<B::kLowSums, B::kInputs, R::kLowWeights>();
      amx_dot_bytes<B::kHighSums, B::kInputs, R::kHighWeights>();
    });
  };
  multiply(0);
  for (int64_t step = 0; step < tile.steps; ++step) {
    R::for_each_block(rows, [&](auto block) INLINE_LAMBDA {
      using B = decltype(block);
      amx_store<B::kLowSums>(low + B::kFirstRow, sizeof(Ints));
      amx_store<B::kHighSums>(high + B::kFirstRow, sizeof(Ints));
    });
    if (step + 1 < tile.steps) multiply(step + 1);
    const auto* inputs = tile.inputs + step * rows;
    const Pair scale = tile.layout.scales()[tile.first + step].widen();
    for (int64_t r = 0; r < rows; ++r) {
      const int32_t first = inputs[r].first_sum;
      add_scaled(tile.sums[r], low[r] + first, high[r] + first, scale, splat(inputs[r].scale));
    }
  }
}
