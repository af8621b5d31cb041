// `Backend.linear`: norm, matrix product, bias, gate and residual.
#include "blocks.h"
#include "convert.h"
#include "kernels.h"
#include "part.h"
#include "tile.h"
#ifdef SPECSTEP_OPT_IN
#include "amx.h"
#endif

namespace {

// Rows go through the weights in chunks. A thread takes a few strips at a time, and a block of
// the chunk's inputs stays in its second-level cache meanwhile, beside those strips' sums.
constexpr int64_t kChunkRows = 140;
constexpr int64_t kBlockBytes = kRegisters * 16 << 10;
constexpr int64_t kClaimColumns = 512;
// How far ahead of a lone tile each plane is prefetched. Skylake and Zen 3, which lack VNNI, are
// 5 to 10% faster with half the distance.
constexpr int64_t kPrefetchBytes = kHasVnni ? 1024 : 512;
// Several tiles take turns at this much of a strip, which stays in the first-level cache.
// Narrower vectors read slowly enough for the second level, and only lose by short turns.
constexpr int64_t kRunBytes = kLanes == 16 ? 16 << 10 : 8 << 20;

template <class Format>
int64_t least_claim(const Layout<Format>& layout) {
  return ceil_div(kLeastClaimBytes, layout.steps * layout.kStepBytes);
}

// One chunk of rows on its way through the matrix. Every thread holds a copy.
template <class Format>
class Chunk {
  using Input = typename Format::Input;
  static constexpr int64_t kCellBytes = sizeof(typename Format::Cell);
  static constexpr int64_t kUnitRows = ::kUnitRows<Format>;

 public:
  // `inputs` is ordered `[tile][step][row of the tile]`.
  Chunk(const Part& call, const Layout<Format>& layout, Range rows, Input* inputs)
      : call_(call),
        layout_(layout),
        rows_(rows),
        tiles_({0, ceil_div(rows.size(), kUnitRows)},
               kMostRows<Format> / kUnitRows - (Format::kTwins && rows.size() > kTileRows)),
        inputs_(inputs) {}

  // Norms and converts some of the chunk's rows.
  void prepare_inputs(Range mine) const {
    for (int64_t t = 0; t < tiles_.count(); ++t) {
      const Range tile = tile_rows(t), rows = tile.overlap(mine);
      for (int64_t row = rows.begin; row < rows.end; ++row) prepare_row(row, tile);
    }
  }

  void compute(const Team& team) const {
    team.claim(layout_.strips, least_claim(layout_), [&](Range strips) {
      const EvenSplit groups(strips, kClaimColumns / kStripWidth);
      for (int64_t g = 0; g < groups.count(); ++g) compute_strips(groups[g]);
    });
  }

 private:
  Range tile_rows(int64_t tile) const {
    const Range units = tiles_[tile];
    return {units.begin * kUnitRows, std::min(units.end * kUnitRows, rows_.size())};
  }

  void prepare_row(int64_t row, Range tile) const {
    const int64_t padded = layout_.steps * Format::kDepth;
    const float* x = call_.normed_row(rows_.begin + row, padded);
    Input* out = inputs_ + tile.begin * layout_.steps;
    for (int64_t k = 0; k < padded; k += Format::kDepth, out += tile.size()) {
      Input input;
      convert(x + k, input);
      place_input<Format>(input, row - tile.begin, tile.size(), out);
    }
  }

  void compute_strips(Range strips) const {
    static thread_local Scratch scratch;
    const int64_t rows = round_up(rows_.size(), kUnitRows);
    Pair* all_sums = scratch.get<Pair>(strips.size() * rows);
    const EvenSplit blocks({0, layout_.steps}, kBlockBytes / (rows * sizeof(Input)));
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const Range steps = blocks[b];
      const bool is_last = steps.end == layout_.steps;
      for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
        Pair* sums = all_sums + (blocks.count() > 1 ? (strip - strips.begin) * rows : 0);
        const int64_t following = strip + 1 < strips.end ? layout_.index(strip + 1, steps.begin)
                                  : is_last              ? layout_.index(strips.end, 0)
                                                         : layout_.index(strips.begin, steps.end);
        accumulate(strip, steps, following, sums);
      }
    }
  }

  // A lone tile streams its weights from memory. Several take turns at a short run of them, and
  // each fetches its part of the next run, or of the `following` cells, so memory is never idle.
  void accumulate(int64_t strip, Range steps, int64_t following, Pair* sums) const {
    const int64_t count = tiles_.count(), stride = ceil_div(kCellBytes, count);
    const int64_t length = count == 1 ? steps.size() : kRunBytes / layout_.kStepBytes;
    for (int64_t begin = steps.begin; begin < steps.end; begin += length) {
      const int64_t end = std::min(begin + length, steps.end), first = layout_.index(strip, begin);
      const int64_t next = end < steps.end ? first + length : following;
      int64_t ahead = count == 1 ? first * kCellBytes + kPrefetchBytes : next * kCellBytes;
      for (int64_t t = 0; t < count; ++t, ahead += stride * (end - begin)) {
        const Range rows = tile_rows(t);
        const Input* inputs = inputs_ + rows.begin * layout_.steps + begin * rows.size();
        const Tile<Format> tile{layout_, first, end - begin, inputs, sums + rows.begin,
                                ahead,   stride};
        if (begin == 0) clear(tile.sums, rows.size());
        if (end == layout_.steps) call_.prefetch_outputs(strip, rows.shifted(rows_.begin));
        multiply_rows(tile, rows.size());
        if (end == layout_.steps) finish(strip, rows, tile.sums);
      }
    }
  }

  void finish(int64_t strip, Range rows, const Pair* sums) const {
    call_.write(strip, rows.shifted(rows_.begin),
                [&](int64_t r) INLINE_LAMBDA { return own_sums<Format>(sums, r, rows.size()); });
  }

  const Part& call_;
  const Layout<Format>& layout_;
  Range rows_;
  EvenSplit tiles_;
  Input* inputs_;
};

template <class Format>
void run(const Part& call, const Layout<Format>& layout, const Team& team) {
  using Input = typename Format::Input;
  constexpr int64_t kSpare = kUnitRows<Format>;
  if (call.rows == 1) {
    // Each thread prepares a lone row for itself, which is quicker than waiting for another.
    static thread_local Scratch scratch;
    const Chunk<Format> chunk(call, layout, {0, 1}, scratch.get<Input>(layout.steps + kSpare));
    chunk.prepare_inputs({0, 1});
    return chunk.compute(team);
  }
  const EvenSplit chunks({0, call.rows}, kChunkRows);
  for (int64_t c = 0; c < chunks.count(); ++c) {
    if (c > 0) team.wait();
    // An even share keeps two threads from writing to one cache line.
    const int64_t rows = chunks[c].size(), share = round_up(ceil_div(rows, team.size), 2);
    Input* inputs = team.share<Input>(rows * layout.steps + kSpare);
    const Chunk<Format> chunk(call, layout, chunks[c], inputs);
    chunk.prepare_inputs({team.index * share, (team.index + 1) * share});
    team.wait();
    chunk.compute(team);
  }
}

void run_part(const Part& part, const Team& team) {
  if (part.matrix.dtype == kBlocks) return run_blocks(part, team);
  const auto run_layout = [&](auto layout) { run(part, layout, team); };
#ifdef SPECSTEP_OPT_IN
  const Matrix& matrix = part.matrix;
  matrix.dtype == kAmxPairs ? run_layout(Layout<AmxPairFormat>(matrix))
                            : with_layout(matrix, run_layout);
  AmxRegisters::release();
#else
  with_layout(part.matrix, run_layout);
#endif
}

}  // namespace

void run_linear(const LinearCall& call, const Team& team) {
  const Matrix& whole = call.matrix;
  if (whole.dtype != kJoined) return run_part({call, whole, 0, Part::kOwnColumns}, team);
  for (int64_t p = 0, column = 0; p < whole.num_parts; ++p) {
    const Matrix& matrix = whole.parts[p];
    if (p > 0) wait_before_linear(matrix, team);
    const auto role = !whole.gated ? Part::kOwnColumns : p == 0 ? Part::kGate : Part::kUp;
    run_part({call, matrix, column, role}, team);
    if (!whole.gated) column += matrix.outputs;
  }
}

void wait_before_linear(const Matrix& matrix, const Team& team) {
  if (matrix.dtype == kJoined) return wait_before_linear(matrix.parts[0], team);
  if (matrix.dtype == kBlocks) return wait_before_blocks(matrix, team);
  with_layout(matrix, [&](auto layout) {
    const Range strips = team.first_claim(layout.strips, least_claim(layout));
    const int64_t strip_bytes = layout.steps * layout.kStepBytes / layout.kPlanes;
    int64_t next = strips.begin * strip_bytes;
    const int64_t end =
        next + std::min(strips.size() * strip_bytes, kHeadStartBytes / layout.kPlanes);
    team.wait([&] {
      layout.for_each_line(next, [](const char* line) { prefetch_to_second_level(line); });
      return (next += kCacheLine) < end;
    });
  });
}

#ifdef SPECSTEP_OPT_IN
SPECSTEP_EXPORT int allow_amx() { return request_amx(); }
#endif
