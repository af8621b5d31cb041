// The inner loops of `linear` on AMX, whose registers are matrices of up to 16 rows of 64 bytes.
// A register of weights takes one vector from each plane, so the packed layouts serve as they are.
#pragma once

#include "convert.h"
#include "tile.h"

struct AmxPairFormat : PairFormat {};

struct AmxInt8Format : Int8Format {
  static constexpr bool kTwins = false;
  // Its values are those for every cell's first quad, and then those for the second.
  struct Input : Int8Format::Input {};
};

constexpr int kAmxRows = 16;
template <>
inline constexpr int kMostRows<AmxPairFormat> = kAmxRows;
template <>
inline constexpr int kMostRows<AmxInt8Format> = kAmxRows;

INLINE void convert(const float* x, AmxInt8Format::Input& input) {
  convert(x, static_cast<Int8Format::Input&>(input));
  const auto quads = read<Words>(input.factors);
  constexpr int kPlanes = Int8Format::kPlanes, kQuads = Int8Format::kQuads;
  Words sorted = {};
  UNROLL for (int q = 0; q < kLanes; ++q) sorted[q % kQuads * kPlanes + q / kQuads] = quads[q];
  std::memcpy(input.factors, &sorted, sizeof sorted);
}

// The shapes of one thread's registers. They last for one `linear`, since PyTorch may set its own
// on the same thread before the next.
class AmxRegisters {
 public:
  enum Number { kLowSums, kHighSums, kInputs, kLowWeights, kHighWeights };

  static void prepare(int64_t rows, int planes) {
    if (rows == rows_) return;
    Shapes shapes = {};
    shapes.palette = 1;
    const auto set = [&](Number number, int height, int bytes) {
      shapes.rows[number] = height, shapes.row_bytes[number] = bytes;
    };
    for (Number sums : {kLowSums, kHighSums}) set(sums, rows, sizeof(Floats));
    for (Number weights : {kLowWeights, kHighWeights}) set(weights, planes, sizeof(Words));
    set(kInputs, rows, 4 * planes);
    amx_configure(&shapes);
    rows_ = rows;
  }

  static void release() {
    if (rows_) amx_release();
    rows_ = 0;
  }

 private:
  // What `ldtilecfg` reads.
  struct alignas(kCacheLine) Shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static inline thread_local int64_t rows_ = 0;
};

// Fetches a step's part of what lies ahead, each line once: AMX's steps are too short for more.
template <class Format>
INLINE void prefetch_ahead(const Tile<Format>& tile, int64_t step) {
  const int64_t begin = tile.ahead_of(step), end = begin + tile.ahead_stride;
  for (int64_t at = round_up(begin, kCacheLine); at < end; at += kCacheLine) {
    tile.layout.for_each_line(at, [](const char* line) { prefetch(line); });
  }
}

// Loads the operands of two products. `weights` has a `low` and a `high` in the first plane.
template <class Format, class Weights>
INLINE void load_operands(const Tile<Format>& tile, const void* inputs, const Weights& weights) {
  amx_load<AmxRegisters::kInputs>(inputs, sizeof(typename Format::Input));
  amx_load<AmxRegisters::kLowWeights>(&weights.low, tile.layout.plane_bytes);
  amx_load<AmxRegisters::kHighWeights>(&weights.high, tile.layout.plane_bytes);
}

inline void multiply_rows(const Tile<AmxPairFormat>& tile, int64_t rows) {
  using R = AmxRegisters;
  R::prepare(rows, PairFormat::kPlanes);
  amx_load<R::kLowSums>(&tile.sums->low, sizeof(Pair));
  amx_load<R::kHighSums>(&tile.sums->high, sizeof(Pair));
  for (int64_t step = 0; step < tile.steps; ++step) {
    prefetch_ahead(tile, step);
    load_operands(tile, tile.inputs + step * rows, tile.layout.at(0, tile.first + step));
    amx_dot_pairs<R::kLowSums, R::kInputs, R::kLowWeights>();
    amx_dot_pairs<R::kHighSums, R::kInputs, R::kHighWeights>();
  }
  amx_store<R::kLowSums>(&tile.sums->low, sizeof(Pair));
  amx_store<R::kHighSums>(&tile.sums->high, sizeof(Pair));
}

// Integer sums are exact, and are scaled as on the other paths, so the bits are theirs.
inline void multiply_rows(const Tile<AmxInt8Format>& tile, int64_t rows) {
  using R = AmxRegisters;
  R::prepare(rows, Int8Format::kPlanes);
  for (int64_t step = 0; step < tile.steps; ++step) {
    const auto* inputs = tile.inputs + step * rows;
    prefetch_ahead(tile, step);
    prefetch(tile.layout.scales() + tile.ahead_of(step) / sizeof(Int8Format::Cell));
    amx_zero<R::kLowSums>(), amx_zero<R::kHighSums>();
    for (int quad = 0; quad < Int8Format::kQuads; ++quad) {
      load_operands(tile, inputs->factors[0] + 4 * Int8Format::kPlanes * quad,
                    tile.layout.at(0, tile.first + step).quads[quad]);
      amx_dot_bytes<R::kLowSums, R::kInputs, R::kLowWeights>();
      amx_dot_bytes<R::kHighSums, R::kInputs, R::kHighWeights>();
    }
    Ints low[kAmxRows], high[kAmxRows];
    amx_store<R::kLowSums>(low, sizeof(Ints)), amx_store<R::kHighSums>(high, sizeof(Ints));
    const Pair scale = tile.layout.scales()[tile.first + step].widen();
    for (int64_t r = 0; r < rows; ++r) {
      const int32_t first = inputs[r].first_sum;
      add_scaled(tile.sums[r], low[r] + first, high[r] + first, scale, splat(inputs[r].scale));
    }
  }
}

// Calls `body` with the matrix's `Layout` if it was packed for AMX, and returns whether it was.
template <class Body>
bool with_amx_layout(const Matrix& matrix, Body body) {
  if (matrix.dtype == kAmxPairs) {
    body(Layout<AmxPairFormat>(matrix));
  } else if (matrix.dtype == kAmxInt8) {
    body(Layout<AmxInt8Format>(matrix));
  } else {
    return false;
  }
  AmxRegisters::release();
  return true;
}
