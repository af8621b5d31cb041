// The layout of a packed matrix.
//
// Output columns go in strips, two vectors wide, so a lane sums one column from its first input
// to its last. In a gated layer the first vector holds gates and the second their up columns.
// A strip's inputs go in steps, and a step is eight cells. The cells lie in eight planes, each
// ordered `[strip][step]`. Some cores read eight streams from memory faster than one, so the planes
// lie apart. For the others they are interleaved, `[strip][step][plane]`.
#pragma once

#include "dots.h"
#include "runtime.h"

constexpr int kStripWidth = 2 * kLanes;

// Whether this build holds the opt-in paths. One build of AVX-512 with VNNI serves all three.
#ifdef SPECSTEP_OPT_IN
constexpr bool kOptIn = true;
#else
constexpr bool kOptIn = false;
#endif

// One value for each column of a strip. GCC would copy or clear a plain struct 16 bytes at a time,
// and a whole vector that is loaded from there next has to wait for the cache.
struct Pair {
  Floats low, high;

  Pair() = default;
  INLINE Pair(Floats low, Floats high) : low(low), high(high) {}
  INLINE Pair(const Pair& other) : low(other.low), high(other.high) {}
  INLINE void operator=(const Pair& other) { low = other.low, high = other.high; }
};

INLINE void clear(Pair* sums, int64_t count) {
  const Floats zero = in_register(Floats{});
  for (int64_t i = 0; i < count; ++i) sums[i] = {zero, zero};
}

// One stored number for each column of a strip.
template <class T>
struct FloatCell {
  T values[kStripWidth];

  static constexpr int slot(int column) { return column; }
  INLINE Pair widen() const { return {load(values), load(values + kLanes)}; }
};

// Two bfloat16 columns share a 32-bit lane, so that a shift and a mask widen them.
template <>
struct FloatCell<Bfloat16> {
  Bfloat16 values[kStripWidth];

  static constexpr int slot(int column) { return column % kLanes * 2 + column / kLanes; }
  INLINE Pair widen() const {
    const auto both = in_register(read<Words>(values));
    return {Floats(both << 16), Floats(both & 0xffff0000)};
  }
};

// Weights as stored. A cell holds one input's weights.
template <class T>
struct FloatFormat {
  static constexpr int kPlanes = 8;
  static constexpr int kDepth = kPlanes;  // Inputs in a step.
  static constexpr int kScaleBytes = 0;
  static constexpr bool kTwins = false;
  using Cell = FloatCell<T>;
  // One row's activations for a step.
  struct Input {
    float values[kDepth];
  };

  static INLINE Pair weights(const Cell& cell) { return cell.widen(); }
  static INLINE Floats spread(const Input& input, int plane) { return splat(input.values[plane]); }
};

// bfloat16 weights for the opt-in paths, whose activations are rounded to bfloat16 too. A lane
// holds two neighbouring inputs' weights, and a step has as many planes as an AMX register rows.
struct PairFormat {
  static constexpr int kPlanes = 16, kDepth = 2 * kPlanes;
  static constexpr int kScaleBytes = 0;
  static constexpr bool kTwins = false;
  struct Cell {
    Words low, high;
  };
  struct Input {
    Bfloat16 values[kDepth];
  };

  static INLINE Cell weights(const Cell& cell) {
    return {in_register(cell.low), in_register(cell.high)};
  }
  static INLINE Words spread(const Input& input, int plane) {
    return repeat<Words, uint32_t>(input.values + 2 * plane);
  }
};

// A step's 64 weights and its 64 activations are each multiplied by a Hadamard matrix before they
// are rounded. Their dot product stays the same, and an outlier is spread over all 64, so that
// it no longer coarsens the rest.
struct Int8Input {
  int8_t factors[kBytePasses][64];
  float scale;
  int32_t first_sum;  // What the integer sums start from.
};

// A cell holds `Quads` quads of inputs, and one more plane holds each column's scale.
template <int Quads>
struct ByteFormat {
  static constexpr int kDepth = 64, kQuads = Quads, kPlanes = kDepth / (4 * Quads);
  using Scales = FloatCell<Bfloat16>;
  static constexpr int kScaleBytes = sizeof(Scales);
  // VNNI's products outrun its loads, so rows go in twins, which share them. See `tile.h`.
  static constexpr bool kTwins = kHasVnni && Quads == 2;
  struct Cell {
    struct {
      Ints low, high;
    } quads[kQuads];
  };
  using Input = Int8Input;
};
using Int8Format = ByteFormat<2>;
using AmxInt8Format = ByteFormat<1>;  // A step fills the 16 rows of a register.

inline bool is_in_pairs(const Matrix& m) { return m.dtype == kPairs || m.dtype == kAmxPairs; }
inline int64_t outputs_per_strip(const Matrix& m) { return m.gated ? kLanes : kStripWidth; }

// Planes a multiple of 4 KiB apart would fight over the same sets of the first-level cache.
inline int64_t staggered(int64_t bytes, int planes) {
  return bytes < 16384 ? round_up(bytes, kCacheLine) : round_up(bytes, 4096) + 4096 / planes;
}

// The stacked row that a column of a strip holds, or -1 past the matrix's edge.
inline int64_t stacked_row(const Matrix& matrix, int64_t strip, int column) {
  const int64_t width = outputs_per_strip(matrix), output = strip * width + column % width;
  return output < matrix.outputs ? output + column / width * matrix.outputs : -1;
}

template <class Format>
struct Layout {
  using Cell = typename Format::Cell;
  static constexpr int kPlanes = Format::kPlanes;
  static constexpr int64_t kStepBytes = kPlanes * sizeof(Cell);

  char* data;
  int64_t strips, steps;
  int64_t spacing;      // From a cell to the next of its plane, in cells.
  int64_t plane_bytes;  // From a cell to the same one of the next plane.

  explicit Layout(const Matrix& matrix)
      : data(matrix.data),
        strips(ceil_div(matrix.outputs, outputs_per_strip(matrix))),
        steps(ceil_div(matrix.inputs, Format::kDepth)),
        spacing(matrix.interleaved ? kPlanes : 1),
        plane_bytes(matrix.interleaved ? sizeof(Cell)
                                       : staggered(strips * steps * sizeof(Cell), kPlanes)) {}

  int64_t bytes() const { return cell_bytes() + strips * steps * Format::kScaleBytes; }
  int64_t index(int64_t strip, int64_t step) const { return strip * steps + step; }
  Cell& at(int plane, int64_t index) const {
    return reinterpret_cast<Cell*>(data + plane * plane_bytes)[index * spacing];
  }
  // A strip's cells, counted across the planes and then along the steps.
  Cell& cell(int64_t strip, int64_t number) const {
    return at(number % kPlanes, index(strip, number / kPlanes));
  }
  auto* scales() const { return reinterpret_cast<Int8Format::Scales*>(data + cell_bytes()); }

  // Calls `fetch` for the cache lines that hold a line's worth of every plane, `offset` bytes in.
  template <class Fetch>
  INLINE void for_each_line(int64_t offset, Fetch fetch) const {
    const int64_t stride = spacing == 1 ? plane_bytes : kCacheLine;
    for (int plane = 0; plane < kPlanes; ++plane) fetch(data + offset * spacing + plane * stride);
  }

 private:
  int64_t cell_bytes() const {
    return spacing == 1 ? kPlanes * plane_bytes : strips * steps * kStepBytes;
  }
};

// Calls `body` with the matrix's `Layout`.
template <class Body>
void with_layout(const Matrix& matrix, Body body) {
  if (matrix.dtype == kInt8) return body(Layout<Int8Format>(matrix));
  if constexpr (kOptIn) {
    if (matrix.dtype == kAmxInt8) return body(Layout<AmxInt8Format>(matrix));
    if (is_in_pairs(matrix)) return body(Layout<PairFormat>(matrix));
  }
  with_float_type(matrix.dtype,
                  [&](auto type) { body(Layout<FloatFormat<decltype(type)>>(matrix)); });
}
