// Writes matrices in the packed layout, and reads single rows back.
#include "blocks.h"

namespace {

constexpr int kGroup = Int8Format::kDepth;
constexpr int kScaleCandidates = 8;

// The source row of each column of a strip, or null past the matrix's edge.
template <class T>
struct StripRows {
  const T* rows[kStripWidth];

  StripRows(const Matrix& matrix, const void* const* stacked, int64_t strip) {
    for (int column = 0; column < kStripWidth; ++column) {
      const int64_t row = stacked_row(matrix, strip, column);
      rows[column] = row < 0 ? nullptr : static_cast<const T*>(stacked[row]);
    }
  }

  // Copies `kGroup` inputs from `first` on into cells, padding with zeros.
  void transpose(int64_t first, int64_t inputs, FloatCell<T> (&cells)[kGroup]) const {
    const int64_t count = std::min<int64_t>(kGroup, inputs - first);
    for (int column = 0; column < kStripWidth; ++column) {
      const int slot = FloatCell<T>::slot(column);
      const T* row = rows[column];
      if (row && count == kGroup) {
        prefetch(row + first + 2 * kGroup), prefetch(row + first + 5 * kGroup / 2);
#pragma GCC unroll 8
        for (int k = 0; k < kGroup; ++k) cells[k].values[slot] = row[first + k];
      } else {
        for (int k = 0; k < kGroup; ++k) {
          cells[k].values[slot] = row && k < count ? row[first + k] : T{};
        }
      }
    }
  }
};

__attribute__((noinline)) void rotate(Floats (&weights)[kGroup]) { hadamard_across(weights); }

INLINE Floats nearest_level(Floats value, Floats inverse_scale) {
  return clamp(value * inverse_scale + kRounder - kRounder, -128.0f, 127.0f);
}

// Each lane's scale maps its largest weight to about -128. Of the first few bfloat16 values
// there, the one with the least squared error wins.
Floats choose_scale(const Floats (&weights)[kGroup]) {
  Words largest = {};
  for (Floats weight : weights) {
    largest = Words(weight) << 1 > largest << 1 ? Words(weight) : largest;
  }
  const Floats size = Floats(largest << 1 >> 1) / 128.0f;
  const Words first = Words(size < 1e-30f ? splat(1e-30f) : size) | (~largest & 0x80000000);
  Floats best = Floats(first & 0xffff0000), least_error = splat(INFINITY);
  for (uint32_t candidate = 0; candidate < kScaleCandidates; ++candidate) {
    const auto scale = Floats((first & 0xffff0000) + (candidate << 16));
    const Floats inverse = 1.0f / scale;
    Floats error = {};
    for (Floats weight : weights) {
      const Floats miss = weight - nearest_level(weight, inverse) * scale;
      error += miss * miss;
    }
    best = error < least_error ? scale : best;
    least_error = error < least_error ? error : least_error;
  }
  return best;
}

INLINE Ints round_four(const Floats* weights, Floats inverse_scale) {
  Words bytes = {};
  UNROLL for (int i = 0; i < 4; ++i) {
    const auto level = Words(nearest_level(weights[i], inverse_scale) + kRounder);
    bytes |= (level & 0xff) << (8 * i);
  }
  return Ints(bytes ^ kUnsignedBits);
}

template <class T, int Quads>
void write_group(const Layout<ByteFormat<Quads>>& layout, int64_t strip, int64_t first,
                 const FloatCell<T> (&cells)[kGroup]) {
  Floats low[kGroup], high[kGroup];
  for (int k = 0; k < kGroup; ++k) {
    const Pair weights = cells[k].widen();
    // Rotating both sides multiplies their dot product by `kGroup`.
    low[k] = weights.low / kGroup, high[k] = weights.high / kGroup;
  }
  rotate(low), rotate(high);
  const Pair scale = {choose_scale(low), choose_scale(high)};
  const int64_t index = layout.index(strip, first / kGroup);
  const Words both = Words(scale.low) >> 16 | Words(scale.high);
  std::memcpy(layout.scales() + index, &both, sizeof both);
  for (int quad = 0; quad < kGroup / 4; ++quad) {
    auto& bytes = layout.at(quad / Quads, index).quads[quad % Quads];
    bytes.low = round_four(low + 4 * quad, 1.0f / scale.low);
    bytes.high = round_four(high + 4 * quad, 1.0f / scale.high);
  }
}

template <class T>
void write_group(const Layout<FloatFormat<T>>& layout, int64_t strip, int64_t first,
                 const FloatCell<T> (&cells)[kGroup]) {
  for (int64_t k = first; k < std::min(first + kGroup, layout.steps * layout.kPlanes); ++k) {
    layout.cell(strip, k) = cells[k - first];
  }
}

void write_group(const Layout<PairFormat>& layout, int64_t strip, int64_t first,
                 const FloatCell<Bfloat16> (&cells)[kGroup]) {
  for (int k = 0; k < kGroup && first + k < layout.steps * PairFormat::kDepth; k += 2) {
    const Pair even = cells[k].widen(), odd = cells[k + 1].widen();
    layout.cell(strip, (first + k) / 2) = {Words(even.low) >> 16 | Words(odd.low),
                                           Words(even.high) >> 16 | Words(odd.high)};
  }
}

template <class T, class Format>
void pack_strips(const Matrix& matrix, const void* const* stacked, int threads) {
  const Layout<Format> layout(matrix);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t strip = 0; strip < layout.strips; ++strip) {
    const StripRows<T> source(matrix, stacked, strip);
    for (int64_t first = 0; first < matrix.inputs; first += kGroup) {
      alignas(kCacheLine) FloatCell<T> cells[kGroup];
      source.transpose(first, matrix.inputs, cells);
      write_group(layout, strip, first, cells);
    }
  }
}

float lane(Pair pair, int column) {
  return (column < kLanes ? pair.low : pair.high)[column % kLanes];
}

template <class T>
void read_row(const Layout<FloatFormat<T>>& layout, int64_t output, int64_t inputs, float* out) {
  for (int64_t k = 0; k < inputs; ++k) {
    out[k] = lane(layout.cell(output / kStripWidth, k).widen(), output % kStripWidth);
  }
}

[[maybe_unused]] void read_row(const Layout<PairFormat>& layout, int64_t output, int64_t inputs,
                               float* out) {
  for (int64_t k = 0; k < inputs; ++k) {
    const auto widen = [k](Words two) { return Floats(k % 2 ? two & 0xffff0000 : two << 16); };
    const auto& [low, high] = layout.cell(output / kStripWidth, k / 2);
    out[k] = lane({widen(low), widen(high)}, output % kStripWidth);
  }
}

template <int Quads>
void read_row(const Layout<ByteFormat<Quads>>& layout, int64_t output, int64_t inputs, float* out) {
  const int column = output % kStripWidth;
  for (int64_t first = 0; first < inputs; first += kGroup) {
    const int64_t index = layout.index(output / kStripWidth, first / kGroup);
    Floats levels[kGroup / kLanes];
    for (int k = 0; k < kGroup; ++k) {
      const auto* quad = &layout.at(k / 4 / Quads, index).quads[k / 4 % Quads];
      const uint8_t byte = reinterpret_cast<const uint8_t*>(quad)[4 * column + k % 4];
      levels[k / kLanes][k % kLanes] = int8_t(byte ^ kUnsignedBits >> k % 4 * 8);
    }
    hadamard(levels);
    const float scale = lane(layout.scales()[index].widen(), column);
    for (int k = 0; k < kGroup; k += kLanes) {
      store_some(out + first + k, levels[k / kLanes] * scale, inputs - first - k);
    }
  }
}

void read_any_row(const Matrix& matrix, int64_t output, float* out) {
  if (matrix.dtype == kBlocks) return read_block_row(matrix, output, out);
  if (matrix.dtype != kJoined) {
    return with_layout(matrix, [&](auto layout) { read_row(layout, output, matrix.inputs, out); });
  }
  const Matrix* part = matrix.parts;
  for (; output >= part->outputs; ++part) output -= part->outputs;
  read_any_row(*part, output, out);
}

}  // namespace

SPECSTEP_EXPORT int64_t packed_bytes(const Matrix* matrix) {
  if (matrix->dtype == kBlocks) return BlockLayout(*matrix).bytes();
  int64_t bytes = 0;
  with_layout(*matrix, [&](auto layout) { bytes = layout.bytes(); });
  return bytes;
}

SPECSTEP_EXPORT void pack(const PackCall* call, int64_t threads) {
  const Matrix& matrix = call->matrix;
  if (matrix.dtype == kBlocks) return pack_blocks(*call, threads);
  if (kOptIn && is_in_pairs(matrix)) {
    return pack_strips<Bfloat16, PairFormat>(matrix, call->stacked, threads);
  }
  with_float_type(call->source_dtype, [&](auto type) {
    using T = decltype(type);
    auto run = matrix.dtype == kInt8 ? pack_strips<T, Int8Format> : pack_strips<T, FloatFormat<T>>;
    if (kOptIn && matrix.dtype == kAmxInt8) run = pack_strips<T, AmxInt8Format>;
    run(matrix, call->stacked, threads);
  });
}

SPECSTEP_EXPORT Fault embed(const EmbedCall* call, int64_t threads) {
  const KernelTimer timer;
  const int64_t inputs = call->matrix.inputs;
  const auto is_bad = [&](int64_t id) { return id < 0 || id >= call->matrix.outputs; };
  if (std::any_of(call->token_ids, call->token_ids + call->rows, is_bad)) return kTokenId;
#pragma omp parallel for num_threads(threads) if (call->rows > 1)
  for (int64_t row = 0; row < call->rows; ++row) {
    read_any_row(call->matrix, call->token_ids[row], call->out + row * inputs);
  }
  return kNone;
}
