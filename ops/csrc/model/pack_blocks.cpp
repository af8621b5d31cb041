// Writes stored formats in the layout of `blocks.h`, and reads single rows back.
#include "blocks.h"

namespace {

using Quads = Words[kCellQuads];
constexpr uint32_t kNibbles = 0x0f0f0f0f, kLowBits = 0x01010101, kSignBits = 0x80808080;

// The source rows of one vector of columns. Columns past the matrix's edge repeat its first row.
class Columns {
 public:
  Columns(const Matrix& matrix, const void* const* stacked, int64_t strip, int first) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::max<int64_t>(stacked_row(matrix, strip, first + lane), 0);
      rows_[lane] = stacked ? static_cast<const uint8_t*>(stacked[row]) : nullptr;
    }
  }

  const uint8_t* operator[](int lane) const { return rows_[lane]; }

  // Copies each row's `T` at a byte offset.
  template <class T>
  __attribute__((noinline)) void copy(int64_t offset, T* to) const {
    UNROLL for (int lane = 0; lane < kLanes; ++lane) to[lane] = read<T>(rows_[lane] + offset);
  }

  __attribute__((noinline)) Words word(int64_t offset) const {
    Words words = {};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      words[lane] = read<uint32_t>(rows_[lane] + offset);
    }
    return words;
  }

 private:
  const uint8_t* rows_[kLanes];
};

// Writes one vector of a strip's columns, a group at a time.
class Packer {
 public:
  Packer(const PackCall& call, const BlockLayout& layout, int64_t strip, int column)
      : call_(call),
        layout_(layout),
        strip_(strip),
        column_(column),
        source_(call.matrix, call.stacked, strip, column),
        scales_(call.matrix, call.scales, strip, column),
        zeros_(call.matrix, call.zeros, strip, column) {}

  void pack(int64_t group) {
    group_ = group;
    switch (call_.matrix.blocks.encoding) {
      case kQ8_0: return pack_q8(group * 34);
      case kQ4_0: return pack_small(group * 18, false, false);
      case kQ5_0: return pack_small(group * 22, false, true);
      case kQ5_1: return pack_small(group * 24, true, true);
      case kQ4_K: return pack_k(group * 144, false);
      case kQ5_K: return pack_k(group * 176, true);
      case kQ6_K: return pack_q6(group * 210);
      case kInts4: return pack_grouped(4);
      case kInts8: return pack_grouped(8);
      case kFloat8: return pack_float8();
      case kRounded4: return round_to(4);
      case kRounded5: return round_to(5);
    }
  }

 private:
  template <class T>
  T* record() const {
    return reinterpret_cast<T*>(layout_.record(strip_, group_));
  }

  // This vector's half of one of the group's cells.
  char* half(int64_t cell) const {
    return layout_.cell(strip_, group_ * layout_.group_cells + cell) + column_ * sizeof(uint32_t);
  }

  template <int Bits>
  __attribute__((noinline)) void put(int64_t cell, const Quads& quads) const {
    Levels<Bits>::pack(quads, half(cell), layout_.plane_bytes);
  }

  Range levels_of(int64_t cell) const {
    if (cell == layout_.group_cells) return {};
    return layout_.levels_of(group_ * layout_.group_cells + cell);
  }

  void pack_q8(int64_t block) const {
    source_.copy(block, record<Float16>() + column_);
    Quads quads;
    for (int q = 0; q < kCellQuads; ++q) quads[q] = source_.word(block + 2 + 4 * q) ^ kUnsignedBits;
    put<8>(0, quads);
  }

  // Q4_0, Q5_0 and Q5_1: a scale, perhaps a least weight, perhaps the fifth bits, and nibbles.
  void pack_small(int64_t block, bool has_min, bool has_fifth) const {
    source_.copy(block, record<Float16>() + column_);
    if (has_min) source_.copy(block + 2, record<MinScales::Record>()->mins + column_);
    const int64_t fifths = block + (has_min ? 4 : 2), nibbles = fifths + (has_fifth ? 4 : 0);
    Quads quads;
    for (int q = 0; q < 4; ++q) {
      const Words both = source_.word(nibbles + 4 * q);
      quads[q] = both & kNibbles, quads[q + 4] = both >> 4 & kNibbles;
    }
    if (!has_fifth) return put<4>(0, quads);
    const Words bits = source_.word(fifths);
    // The product moves each of four bits to the foot of a byte.
    for (int q = 0; q < kCellQuads; ++q) quads[q] |= ((bits >> 4 * q & 15) * 0x204081 & kLowBits) << 4;
    put<5>(0, quads);
  }

  // Q4_K and Q5_K. Two cells share each run of 32 bytes.
  void pack_k(int64_t block, bool has_fifth) const {
    pack_six_bit_scales(block);
    Quads fifths = {};
    for (int q = 0; has_fifth && q < kCellQuads; ++q) fifths[q] = source_.word(block + 16 + 4 * q);
    for (int cell = 0; cell < 8; cell += 2) {
      Quads both, quads;
      for (int q = 0; q < kCellQuads; ++q) {
        both[q] = source_.word(block + (has_fifth ? 48 : 16) + 16 * cell + 4 * q);
      }
      for (int c = cell; c < cell + 2; ++c) {
        for (int q = 0; q < kCellQuads; ++q) {
          quads[q] = (both[q] >> c % 2 * 4 & kNibbles) | (fifths[q] >> c & kLowBits) << 4;
        }
        has_fifth ? put<5>(c, quads) : put<4>(c, quads);
      }
    }
  }

  void pack_six_bit_scales(int64_t block) const {
    auto& to = *record<SixBitScales::Record>();
    source_.copy(block, to.scale_units + column_);
    source_.copy(block + 2, to.min_units + column_);
    Quads both_vectors;
    Levels<6>::unpack(to.multiples, sizeof(Words), both_vectors);
    auto* multiples = reinterpret_cast<uint8_t*>(both_vectors) + column_;
    const Words nibbles = source_.word(block + 12);
    for (int kind = 0; kind < 2; ++kind) {  // Scales, then least weights.
      // The later four take their upper two bits from above the first four.
      const Words first = source_.word(block + 4 + 4 * kind);
      const Words later = (nibbles >> 4 * kind & kNibbles) | (first >> 2 & 0x30303030);
      for (int cell = 0; cell < 8; ++cell, multiples += kStripWidth) {
        const Words multiple = (cell < 4 ? first : later) >> cell % 4 * 8 & 63;
        store_low_bytes(reinterpret_cast<int8_t*>(multiples), multiple);
      }
    }
    Levels<6>::pack(both_vectors, to.multiples, sizeof(Words));
  }

  // Q6_K. Each four cells share 64 bytes of nibbles and 32 of upper bits.
  void pack_q6(int64_t block) const {
    auto& to = *record<ByteScales::Record>();
    source_.copy(block + 208, to.units + column_);
    for (int i = 0; i < 16; ++i) source_.copy(block + 192 + i, to.multiples[i] + column_);
    for (int cell = 0; cell < 8; ++cell) {
      const int64_t four = cell / 4, c = cell % 4;
      Quads quads;
      for (int q = 0; q < kCellQuads; ++q) {
        const Words low = source_.word(block + 64 * four + c % 2 * 32 + 4 * q) >> c / 2 * 4;
        const Words high = source_.word(block + 128 + 32 * four + 4 * q) >> 2 * c;
        quads[q] = (low & kNibbles) | (high & 3 * kLowBits) << 4;
      }
      put<6>(cell, quads);
    }
  }

  void pack_grouped(int bits) const {
    const int64_t size = float_bytes(layout_.scale_dtype);
    size == 4 ? scales_.copy(4 * group_, record<float>() + column_)
              : scales_.copy(2 * group_, record<Float16>() + column_);
    for (int lane = 0; call_.zeros && lane < kLanes; ++lane) {
      record<int8_t>()[kStripWidth * size + column_ + lane] = zeros_[lane][group_] - (1 << (bits - 1));
    }
    for (int64_t cell = 0; !levels_of(cell).empty(); ++cell) {
      Quads quads = {};
      read_levels(levels_of(cell), bits, quads);
      if (bits == 8) {
        for (Words& quad : quads) quad ^= kSignBits ^ kUnsignedBits;
      }
      bits == 8 ? put<8>(cell, quads) : put<4>(cell, quads);
    }
  }

  void read_levels(Range levels, int bits, Quads& quads) const {
    if (levels.size() < kCellInputs || levels.begin % 2) {
      for (int64_t k = 0; k < levels.size(); ++k) {
        const int64_t bit = (levels.begin + k) * bits;
        for (int lane = 0; lane < kLanes; ++lane) {
          const uint32_t level = source_[lane][bit / 8] >> bit % 8 & ((1 << bits) - 1);
          quads[k / 4][lane] |= level << k % 4 * 8;
        }
      }
    } else if (bits == 8) {
      for (int q = 0; q < kCellQuads; ++q) quads[q] = source_.word(levels.begin + 4 * q);
    } else {
      const auto spread = [](Words four) {
        const Words twos = (four | four << 8) & 0x00ff00ff;
        return (twos | twos << 4) & kNibbles;
      };
      for (int q = 0; q < kCellQuads; q += 2) {
        const Words eight = source_.word(levels.begin / 2 + 2 * q);
        quads[q] = spread(eight & 0xffff), quads[q + 1] = spread(eight >> 16);
      }
    }
  }

  void pack_float8() const {
    Words nans = {};
    for (int64_t cell = 0; !levels_of(cell).empty(); ++cell) {
      Quads quads = {};
      read_levels(levels_of(cell), 8, quads);
      for (int k = 0; k < kCellInputs; ++k) {
        auto* to = reinterpret_cast<Float8Quad*>(half(cell) + k / 4 * layout_.plane_bytes);
        store_low_bytes(reinterpret_cast<int8_t*>(to->values[k % 4]), quads[k / 4] >> k % 4 * 8);
      }
      for (Words quad : quads) nans |= ((quad & ~kSignBits) + kLowBits) & kSignBits;
    }
    // The kernel would read NaN as a number, so the scale carries it.
    const auto scales = Floats(scales_.word(4 * group_));
    store(record<float>() + column_, nans != 0 ? splat(NAN) : scales);
  }

  // `round_to_ints` of `ops/formats.py`.
  void round_to(int bits) const {
    const float half = 1 << (bits - 1);
    Floats weights[kCellInputs] = {}, low = {}, high = {};
    with_float_type(call_.source_dtype, [&](auto type) {
      const Range levels = levels_of(0);
      decltype(type) values[kCellInputs][kLanes];
      for (int64_t k = 0; k < levels.size(); ++k) {
        source_.copy((levels.begin + k) * sizeof type, values[k]);
      }
      for (int64_t k = 0; k < levels.size(); ++k) weights[k] = load(values[k]);
    });
    for (Floats weight : weights) low = weight < low ? weight : low, high = kLarger(weight, high);
    const Floats largest = high > -low ? high : low;
    const auto nearest = [=](Floats x) { return clamp(x + kRounder - kRounder, -half, half - 1); };
    Floats best = {}, best_gain = {}, units[kCellInputs];
    for (int k = 0; k < kCellInputs; ++k) units[k] = weights[k] / (largest == 0 ? 1.0f : largest);
    for (float reach : {-half, 1 - half, 0.5f - half, -0.5f - half}) {
      Floats overlap = {}, squares = {};
#pragma GCC unroll 2
      for (int k = 0; k < kCellInputs; ++k) {
        const Floats level = nearest(units[k] * reach);
        overlap += level * weights[k], squares += level * level;
      }
      const Floats scale = overlap / kLarger(squares, splat(1.0f)), gain = scale * overlap;
      best = gain <= best_gain ? best : scale;  // NaN stays.
      best_gain = kLarger(best_gain, gain);
    }
    Float16* scales = record<Float16>() + column_;
    for (int lane = 0; lane < kLanes; ++lane) narrow(best[lane], scales[lane]);
    const Floats scale = load(scales) == 0 ? splat(INFINITY) : load(scales);
    const uint32_t mask = (1 << bits) - 1;
    Quads quads = {};
#pragma GCC unroll 4
    for (int k = 0; k < kCellInputs; ++k) {
      quads[k / 4] |= (Words(nearest(weights[k] / scale) + (kRounder + half)) & mask) << k % 4 * 8;
    }
    bits == 4 ? put<4>(0, quads) : put<5>(0, quads);
  }

  const PackCall& call_;
  const BlockLayout& layout_;
  int64_t strip_, group_ = 0;
  int column_;
  Columns source_, scales_, zeros_;
};

// Gives one lane's levels, less the level of zero.
template <class Format>
void read_lane(const char* half, int64_t plane_bytes, int lane, float (&levels)[kCellInputs]) {
  if constexpr (std::is_same_v<Format, Float8Blocks>) {
    for (int k = 0; k < kCellInputs; ++k) {
      const auto* quad = reinterpret_cast<const Float8Quad*>(half + k / 4 * plane_bytes);
      levels[k] = load(quad->values[k % 4])[lane] * 256;
    }
  } else {
    Quads quads;
    Levels<Format::kBits>::unpack(half, plane_bytes, quads);
#pragma GCC unroll 1
    for (int k = 0; k < kCellInputs; ++k) {
      const uint32_t quad = quads[k / 4][lane] ^ (Format::kBits == 8 ? kUnsignedBits : 0);
      levels[k] = int8_t((quad >> k % 4 * 8) - Format::kCentre);
    }
  }
}

}  // namespace

void pack_blocks(const PackCall& call, int64_t threads) {
  const BlockLayout layout(call.matrix);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t strip = 0; strip < layout.strips; ++strip) {
    for (int column = 0; column < kStripWidth; column += kLanes) {
      Packer packer(call, layout, strip, column);
      for (int64_t group = 0; group < layout.groups; ++group) packer.pack(group);
    }
  }
}

void read_block_row(const Matrix& matrix, int64_t output, float* out) {
  const BlockLayout layout(matrix);
  const int64_t strip = output / kStripWidth, half = output % kStripWidth / kLanes;
  const int lane = output % kLanes;
  for (int64_t cell = 0; cell < layout.cells; ++cell) {
    float levels[kCellInputs];
    Scaling scaling = {};
    with_block_format(matrix.blocks, [&](auto format) {
      using Format = decltype(format);
      const char* stored = layout.cell(strip, cell) + half * sizeof(Words);
      read_lane<Format>(stored, layout.plane_bytes, lane, levels);
      const char* record = layout.record(strip, cell / layout.group_cells);
      const typename Format::Scales scales(record, layout.scale_dtype);
      scaling = scales.at(cell % layout.group_cells, half * kLanes);
      if (!Format::Scales::kHasTwo) scaling.later = scaling.scale;
    });
    const Range range = layout.levels_of(cell);
    for (int64_t k = 0; k < range.size(); ++k) {
      const int64_t j = range.begin + k, input = matrix.blocks.order ? matrix.blocks.order[j] : j;
      const float scale = (2 * k < kCellInputs ? scaling.scale : scaling.later)[lane];
      out[input] = levels[k] * scale + scaling.offset[lane];
    }
  }
}
