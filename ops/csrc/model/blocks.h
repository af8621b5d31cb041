// The layout of a matrix in a stored format, which keeps that format's size.
//
// Columns go in strips, as in `matrix.h`. A *cell* holds a strip's levels for 32 inputs, in a
// *piece* of two vectors for each bit of a level. The pieces lie in as many planes, each ordered
// `[strip][cell]`, or are interleaved. The records of scales follow, ordered `[strip][group]`.
// A group that is not a whole number of cells is padded with zeros.
#pragma once

#include "levels.h"
#include "part.h"

constexpr size_t kPieceBytes = 2 * sizeof(Words);

template <int Bits, class ScaleReader>
struct IntBlocks {
  static constexpr int kBits = Bits, kPlanes = Bits;
  using Scales = ScaleReader;
  // What is stored for a level of zero. Levels of 8 bits are stored as `dot_bytes` wants them.
  static constexpr int kCentre = Scales::kCentred && Bits < 8 ? 1 << (Bits - 1) : 0;
  // `LevelSum` needs 5 bits centred. The offsets make up for it.
  static constexpr int kSummedCentre = Bits == 5 ? 16 : kCentre;
};

struct Float8Blocks {
  static constexpr int kBits = kFloatBits, kPlanes = kCellQuads, kCentre = 0, kSummedCentre = 0;
  using Scales = FloatScales<false>;
};

// Calls `body` with a value of the type that describes how the blocks are packed.
template <class Body>
void with_block_format(const Blocks& blocks, Body body) {
  switch (blocks.encoding) {
    case kQ4_0:
    case kInts4:
    case kRounded4:
      if (blocks.has_zeros) return body(IntBlocks<4, FloatScales<true>>{});
      return body(IntBlocks<4, FloatScales<false>>{});
    case kQ8_0:
    case kInts8:
      if (blocks.has_zeros) return body(IntBlocks<8, FloatScales<true>>{});
      return body(IntBlocks<8, FloatScales<false>>{});
    case kQ5_0:
    case kRounded5: return body(IntBlocks<5, FloatScales<false>>{});
    case kQ5_1: return body(IntBlocks<5, MinScales>{});
    case kQ4_K: return body(IntBlocks<4, SixBitScales>{});
    case kQ5_K: return body(IntBlocks<5, SixBitScales>{});
    case kQ6_K: return body(IntBlocks<6, ByteScales>{});
    case kFloat8: return body(Float8Blocks{});
  }
}

struct BlockLayout {
  char *data, *records;
  Dtype scale_dtype;
  int64_t inputs, group_size, strips, groups, group_cells;
  int64_t cells;  // In a strip.
  int64_t planes = 0, record_bytes = 0;
  int64_t plane_bytes, cell_bytes;  // From a piece to the next of its cell, and of its plane.

  explicit BlockLayout(const Matrix& matrix)
      : data(matrix.data),
        scale_dtype(matrix.blocks.scale_dtype),
        inputs(matrix.inputs),
        group_size(matrix.blocks.group_size),
        strips(ceil_div(matrix.outputs, outputs_per_strip(matrix))),
        groups(ceil_div(inputs, group_size)),
        group_cells(ceil_div(group_size, kCellInputs)),
        cells((groups - 1) * group_cells +
              ceil_div(inputs - (groups - 1) * group_size, kCellInputs)) {
    with_block_format(matrix.blocks, [&](auto format) {
      planes = format.kPlanes;
      record_bytes = decltype(format)::Scales::bytes(scale_dtype);
    });
    const int64_t dense_bytes = strips * cells * kPieceBytes;
    plane_bytes = matrix.interleaved ? kPieceBytes : staggered(dense_bytes, 8);
    cell_bytes = matrix.interleaved ? planes * kPieceBytes : kPieceBytes;
    records = data + planes * (matrix.interleaved ? dense_bytes : plane_bytes);
  }

  int64_t bytes() const { return record(strips, 0) - data; }
  char* record(int64_t strip, int64_t group) const {
    return records + (strip * groups + group) * record_bytes;
  }
  char* cell(int64_t strip, int64_t number) const {
    return data + (strip * cells + number) * cell_bytes;
  }

  // Which of a row's levels a strip's cell holds.
  Range levels_of(int64_t cell) const {
    const int64_t group = cell / group_cells * group_size;
    const int64_t first = group + cell % group_cells * kCellInputs;
    return {first, std::min({first + kCellInputs, group + group_size, inputs})};
  }
};

void pack_blocks(const PackCall& call, int64_t threads);
void read_block_row(const Matrix& matrix, int64_t output, float* out);
void run_blocks(const Part& part, const Team& team);
void wait_before_blocks(const Matrix& matrix, const Team& team);
