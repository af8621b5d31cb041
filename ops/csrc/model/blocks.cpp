// `Backend.linear` for stored formats.
#include "block_tile.h"

namespace {

// Rows go through the weights in chunks, whose inputs stay in the second-level cache.
constexpr int64_t kChunkBytes = 512 << 10, kLeastChunkRows = 32, kMostChunkRows = 128;

using MultiplyStrip = void (*)(const BlockLayout&, int64_t, const void*, int64_t, Pair*);

int64_t least_claim(const BlockLayout& layout) {
  return ceil_div(kLeastClaimBytes, layout.cells * layout.cell_bytes);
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

void compute(const Part& part, const BlockLayout& layout, MultiplyStrip multiply, Range rows,
             const void* inputs, const Team& team) {
  team.claim(layout.strips, least_claim(layout), [&](Range strips) {
    Pair sums[kMostChunkRows];
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      std::fill_n(sums, rows.size(), Pair{});
      part.prefetch_outputs(strip, rows);
      multiply(layout, strip, inputs, rows.size(), sums);
      part.write(strip, rows, [&](int64_t r) INLINE_LAMBDA { return sums[r]; });
    }
  });
}

template <class Input>
__attribute__((noinline, noclone)) void run(const Part& part, MultiplyStrip multiply, int centre,
                                            const Team& team) {
  static thread_local Scratch own;
  const BlockLayout layout(part.matrix);
  const int64_t fitting = kChunkBytes / (layout.cells * sizeof(Input));
  const EvenSplit chunks({0, part.rows}, std::clamp(fitting, kLeastChunkRows, kMostChunkRows));
  // Each thread prepares a lone row for itself, which is quicker than waiting for another.
  const bool is_lone = part.rows == 1;
  for (int64_t c = 0; c < chunks.count(); ++c) {
    if (c > 0) team.wait();
    const int64_t rows = chunks[c].size(), count = rows * layout.cells;
    Input* inputs = is_lone ? own.get<Input>(count) : team.share<Input>(count);
    for (int64_t r = is_lone ? 0 : team.index; r < rows; r += team.size) {
      const float* x = arranged_row(part, layout, chunks[c].begin + r);
      for (int64_t at = r; at < count; at += rows, x += kCellInputs) inputs[at].set(x, centre);
    }
    if (!is_lone) team.wait();
    compute(part, layout, multiply, chunks[c], inputs, team);
  }
}

}  // namespace

void run_blocks(const Part& part, const Team& team) {
  with_block_format(part.matrix.blocks, [&](auto format) {
    using Weights = Unpacked<decltype(format)>;
    run<typename Weights::Input>(part, multiply_strip<decltype(format)>, Weights::kCentre, team);
  });
}

void wait_before_blocks(const Matrix& matrix, const Team& team) {
  const BlockLayout layout(matrix);
  const Range strips = team.first_claim(layout.strips, least_claim(layout));
  int64_t next = strips.begin * layout.cells;
  const int64_t end =
      next + std::min(strips.size() * layout.cells, kHeadStartBytes / layout.cell_bytes);
  team.wait([&] {
    for (int64_t line = 0; line < layout.cell_bytes; line += kCacheLine) {
      prefetch_to_second_level(layout.cell(next) + line);
    }
    return ++next < end;
  });
}
