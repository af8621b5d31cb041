// `Backend.linear` for stored formats.
#include "block_tile.h"

namespace {

// Rows go through the weights in chunks, whose inputs stay in the second-level cache.
constexpr int64_t kChunkBytes = kRegisters * 16 << 10;
constexpr int64_t kLeastChunkRows = 4 * kBlockTileRows, kMostChunkRows = 16 * kBlockTileRows;

// What differs between formats. Behind pointers, the loops around it are compiled only once.
struct Kernels {
  int64_t input_bytes;
  bool has_offsets;
  void (*set_inputs)(const float* x, int64_t cells, char* inputs);
  void (*widen_scales)(const BlockLayout&, const char* record, int64_t cell, int64_t count,
                       CellScales* out);
  void (*multiply)(const BlockTile&, int64_t rows);
};

template <int Bits, int Centre>
void set_inputs(const float* x, int64_t cells, char* inputs) {
  auto* typed = reinterpret_cast<CellInput<Bits>*>(inputs);
  for (int64_t c = 0; c < cells; ++c) typed[c].set(x + c * kCellInputs, Centre);
}

// Widens the scales of `count` cells, from the `cell`th of a record's on.
template <class Format>
void widen_scales(const BlockLayout& layout, const char* record, int64_t cell, int64_t count,
                  CellScales* out) {
  using Scales = typename Format::Scales;
  const auto widen = [&](const Scales& scales, int64_t c) INLINE_LAMBDA {
    UNROLL for (int v = 0; v < 2; ++v) {
      Scaling scaling = scales.at(c, v * kLanes);
      if (Format::kSummedCentre != Format::kCentre) {
        scaling.offset += scaling.scale * float(Format::kSummedCentre);
      }
      out->scale[v] = scaling.scale;
      if (Scales::kHasTwo) out->second[v] = scaling.later;
      if (Scales::kHasOffset) out->second[v] = scaling.offset;
    }
    ++out;
  };
  const Dtype dtype = layout.scale_dtype;
  const int64_t group_cells = layout.group_cells, record_bytes = Scales::bytes(dtype);
  const CellScales* end = out + count;
  for (; out < end; record += record_bytes, cell = 0) {
    for (int64_t line = 0; line < record_bytes; line += kCacheLine) {
      prefetch(record + kScalesAheadBytes + line);
    }
    const Scales scales(record, dtype);
    const int64_t last = std::min<int64_t>(group_cells, cell + (end - out));
    for (; cell < last; ++cell) widen(scales, cell);
  }
}

Kernels kernels_of(const Blocks& blocks) {
  Kernels kernels = {};
  with_block_format(blocks, [&](auto format) {
    using Format = decltype(format);
    constexpr int kBits = Format::kBits;
    kernels = {sizeof(CellInput<kBits>), Format::Scales::kHasOffset,
               set_inputs<kBits, Format::kSummedCentre>, widen_scales<Format>, multiply_tile<kBits>};
  });
  return kernels;
}

int64_t least_claim(const BlockLayout& layout) {
  return ceil_div(kLeastClaimBytes, layout.cells * layout.planes * kPieceBytes);
}

// Gives a row's inputs in the order of the cells' levels, with zeros for their padding.
const float* arranged_row(const Part& part, const BlockLayout& layout, int64_t row) {
  const int32_t* order = part.matrix.blocks.order;
  const int64_t padded = layout.cells * kCellInputs;
  const float* x = part.normed_row(row, padded);
  if (!order && (layout.groups == 1 || layout.group_size % kCellInputs == 0)) return x;
  static thread_local Scratch scratch;
  float* arranged = scratch.get<float>(padded);
  std::fill_n(arranged, padded, 0.0f);
  for (int64_t cell = 0; cell < layout.cells; ++cell) {
    const Range levels = layout.levels_of(cell);
    float* to = arranged + cell * kCellInputs;
    for (int64_t j = levels.begin; j < levels.end; ++j) *to++ = x[order ? order[j] : j];
  }
  return arranged;
}

// One chunk of rows on its way through the matrix. Every thread holds a copy.
struct Chunk {
  const Part& part;
  const BlockLayout& layout;
  const Kernels& kernels;
  Range rows;
  char* inputs;  // `[run][row][cell of the run]`

  char* inputs_at(int64_t first_cell, int64_t row) const {
    return inputs + (first_cell * rows.size() + row * kRunCells) * kernels.input_bytes;
  }
  int64_t run_length(int64_t first_cell) const {
    return std::min<int64_t>(kRunCells, layout.cells - first_cell);
  }

  void prepare_row(int64_t row) const {
    const float* x = arranged_row(part, layout, rows.begin + row);
    for (int64_t first = 0; first < layout.cells; first += kRunCells) {
      kernels.set_inputs(x + first * kCellInputs, run_length(first), inputs_at(first, row));
    }
  }

  void compute(Range strips) const {
    const EvenSplit tiles({0, rows.size()}, kBlockTileRows);
    Pair sums[kMostChunkRows];
    CellScales scales[kRunCells];
    BlockTile tile{nullptr, layout.plane_bytes, layout.cell_bytes, 0,
                   scales,  nullptr,            kernels.has_offsets};
    const bool are_plain =
        layout.group_cells == 1 && layout.scale_dtype == kFloat16 && !kernels.has_offsets;
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      clear(sums, rows.size());
      for (int64_t first = 0; first < layout.cells; first += kRunCells) {
        tile.levels = layout.cell(strip, first), tile.cells = run_length(first);
        if (are_plain) {
          tile.stored_scales = reinterpret_cast<const Float16*>(layout.record(strip, first));
        } else {
          const uint32_t group = uint32_t(first) / uint32_t(layout.group_cells);
          kernels.widen_scales(layout, layout.record(strip, group),
                               first - group * layout.group_cells, tile.cells, scales);
        }
        for (int64_t t = 0; t < tiles.count(); ++t) {
          const Range some = tiles[t];
          if (first == 0) part.prefetch_outputs(strip, some.shifted(rows.begin));
          tile.inputs = inputs_at(first, some.begin), tile.sums = sums + some.begin;
          kernels.multiply(tile, some.size());
        }
      }
      part.write(strip, rows, [&](int64_t r) INLINE_LAMBDA { return sums[r]; });
    }
  }
};

}  // namespace

void run_blocks(const Part& part, const Team& team) {
  static thread_local Scratch own;
  const BlockLayout layout(part.matrix);
  const Kernels kernels = kernels_of(part.matrix.blocks);
  const int64_t row_bytes = round_up(layout.cells, kRunCells) * kernels.input_bytes;
  const int64_t fitting = kChunkBytes / row_bytes / kBlockTileRows * kBlockTileRows;
  const EvenSplit chunks({0, part.rows}, std::clamp(fitting, kLeastChunkRows, kMostChunkRows));
  // Each thread prepares a lone row for itself, which is quicker than waiting for another.
  const bool is_lone = part.rows == 1;
  for (int64_t c = 0; c < chunks.count(); ++c) {
    if (c > 0) team.wait();
    const int64_t rows = chunks[c].size();
    char* inputs = is_lone ? own.get<char>(row_bytes) : team.share<char>(rows * row_bytes);
    const Chunk chunk{part, layout, kernels, chunks[c], inputs};
    for (int64_t r = is_lone ? 0 : team.index; r < rows; r += team.size) chunk.prepare_row(r);
    if (!is_lone) team.wait();
    team.claim(layout.strips, least_claim(layout), [&](Range strips) { chunk.compute(strips); });
  }
}

void wait_before_blocks(const Matrix& matrix, const Team& team) {
  const BlockLayout layout(matrix);
  const Range strips = team.first_claim(layout.strips, least_claim(layout));
  const int64_t most = kHeadStartBytes / (layout.planes * kPieceBytes);
  const int64_t count = std::min(strips.size() * layout.cells, most);
  int64_t next = 0;
  team.wait([&] {
    const char* piece = layout.cell(strips.begin, next);
    for (int64_t plane = 0; plane < layout.planes; ++plane, piece += layout.plane_bytes) {
      UNROLL for (size_t line = 0; line < kPieceBytes; line += kCacheLine) {
        prefetch_to_second_level(piece + line);
      }
    }
    return ++next < count;
  });
}
