// The pieces that every stored format is made of: levels of a few bits, and records of scales.
#pragma once

#include "matrix.h"

// The inputs whose weights are unpacked together, and whose activations share a scale.
constexpr int kCellInputs = 32, kCellQuads = kCellInputs / 4;

// Runs of `count` bits from the `first` on, in every byte. The tiles have no registers for them.
struct MaskTable {
  alignas(kCacheLine) uint32_t of[6][7][kLanes] = {};

  constexpr MaskTable() {
    for (int first = 0; first < 6; ++first) {
      for (int count = 0; first + count <= 6; ++count) {
        for (uint32_t& lane : of[first][count]) lane = (((1u << count) - 1) << first) * 0x01010101;
      }
    }
  }
};
inline constexpr MaskTable kMasks;

// One vector of columns by 32 inputs, in `Bits` vectors that lie `stride` bytes apart. Unpacked, it
// is eight quads. The first quads lie in the low bits of the stored bytes, and the others, end to
// end, in the bits above those.
template <int Bits>
struct Levels {
  static INLINE Words quad(int q, const void* stored, int64_t stride, const MaskTable* masks) {
    const auto vector = [&](int v) INLINE_LAMBDA {
      return read<Words>(static_cast<const char*>(stored) + v * stride);
    };
    if constexpr (Bits == 8) return vector(q);
    if (q < Bits) return vector(q) & read<Words>(masks->of[0][Bits]);
    Words joined = {};
    for_each_piece(q, [&](int v, int shift, int first, int count) INLINE_LAMBDA {
      joined |= vector(v) >> shift & read<Words>(masks->of[first][count]);
    });
    return joined;
  }

  static INLINE void unpack(const void* stored, int64_t stride, Words (&quads)[kCellQuads]) {
    const MaskTable* masks = opaque(&kMasks);
    UNROLL for (int q = 0; q < kCellQuads; ++q) quads[q] = quad(q, stored, stride, masks);
  }

  static INLINE void pack(const Words (&quads)[kCellQuads], void* stored, int64_t stride) {
    Words vectors[Bits];
    UNROLL for (int v = 0; v < Bits; ++v) vectors[v] = quads[v];
    UNROLL for (int q = Bits; q < kCellQuads; ++q) {
      for_each_piece(q, [&](int v, int shift, int first, int count) INLINE_LAMBDA {
        vectors[v] |= (quads[q] & read<Words>(kMasks.of[first][count])) << shift;
      });
    }
    UNROLL for (int v = 0; v < Bits; ++v) {
      std::memcpy(static_cast<char*>(stored) + v * stride, vectors + v, sizeof(Words));
    }
  }

 private:
  // Calls `body` for the `count` bits of a later quad, from its `first` on, that lie shifted up in
  // each stored vector.
  template <class Body>
  static INLINE void for_each_piece(int q, Body body) {
    constexpr int kSpare = 8 - Bits;
    UNROLL for (int v = 0; v < Bits; ++v) {
      const int of_quad = (q - Bits) * Bits, of_vector = v * kSpare;
      const int begin = std::max(of_quad, of_vector);
      const int count = std::min(of_quad + Bits, of_vector + kSpare) - begin;
      if (count > 0) body(v, Bits + of_quad - of_vector, begin - of_quad, count);
    }
  }
};

// In place of a number of bits, this stands for FP8, which stores a cell in eight of these.
constexpr int kFloatBits = 0;
struct Float8Quad {
  Float8 values[4][kLanes];
};

// A weight is `level * scale + offset`. Where a cell has two scales, `later` is for its last 16.
struct Scaling {
  Floats scale, later, offset;
};

// Each class below reads a *record*: a strip's scales for one group of inputs. `at` gives those of
// one of the group's cells, for the vector of columns from `column` on.

inline int64_t float_bytes(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// A float for each column. With zeros, a byte for each follows: the zero less the middle level.
template <bool HasZeros>
class FloatScales {
 public:
  static constexpr bool kCentred = true, kHasOffset = HasZeros, kHasTwo = false;
  static int64_t bytes(Dtype dtype) { return kStripWidth * (float_bytes(dtype) + HasZeros); }

  INLINE FloatScales(const char* record, Dtype dtype) : record_(record), dtype_(dtype) {}

  INLINE Scaling at(int64_t, int column) const {
    const Floats scale = dtype_ == kFloat16    ? load(as<Float16>() + column)
                         : dtype_ == kBfloat16 ? load(as<Bfloat16>() + column)
                                               : shortened(load(as<float>() + column));
    if (!HasZeros) return {scale, Floats{}, Floats{}};
    return {scale, Floats{}, -scale * load(as<int8_t>() + kStripWidth * float_bytes(dtype_) + column)};
  }

 private:
  template <class T>
  INLINE const T* as() const {
    return reinterpret_cast<const T*>(record_);
  }
  static INLINE Floats shortened(Floats scale) { return Floats(Words(scale) & ~3u); }  // `scale_sum`

  const char* record_;
  Dtype dtype_;
};

// Q5_1's scale and least weight.
class MinScales {
 public:
  static constexpr bool kCentred = false, kHasOffset = true, kHasTwo = false;
  struct Record {
    Float16 scales[kStripWidth], mins[kStripWidth];
  };
  static int64_t bytes(Dtype) { return sizeof(Record); }

  INLINE MinScales(const char* record, Dtype) : record_(*reinterpret_cast<const Record*>(record)) {}

  INLINE Scaling at(int64_t, int column) const {
    return {load(record_.scales + column), Floats{}, load(record_.mins + column)};
  }

 private:
  const Record& record_;
};

// Q4_K's and Q5_K's: for each of eight cells, 6-bit multiples of two floats.
class SixBitScales {
 public:
  static constexpr bool kCentred = false, kHasOffset = true, kHasTwo = false;
  struct Multiples {
    int8_t scales[8][kStripWidth], mins[8][kStripWidth];
  };
  struct Record {
    Float16 scale_units[kStripWidth], min_units[kStripWidth];
    Words multiples[6];  // The bytes of a `Multiples`, as `Levels<6>`.
  };
  static int64_t bytes(Dtype) { return sizeof(Record); }

  INLINE SixBitScales(const char* bytes, Dtype) {
    const auto& record = *reinterpret_cast<const Record*>(bytes);
    Levels<6>::unpack(record.multiples, sizeof(Words), multiples_);
    UNROLL for (int v = 0; v < 2; ++v) {
      scale_units_[v] = load(record.scale_units + v * kLanes);
      min_units_[v] = -load(record.min_units + v * kLanes);
    }
  }

  INLINE Scaling at(int64_t cell, int column) const {
    const auto* scales = reinterpret_cast<const int8_t*>(multiples_) + cell * kStripWidth + column;
    return {scale_units_[column / kLanes] * load(scales), Floats{},
            min_units_[column / kLanes] * load(scales + sizeof(Multiples::scales))};
  }

 private:
  Words multiples_[kCellQuads];
  Floats scale_units_[2], min_units_[2];
};

// Q6_K's: for each 16 inputs of eight cells, a signed multiple of one float.
class ByteScales {
 public:
  static constexpr bool kCentred = true, kHasOffset = false, kHasTwo = true;
  struct Record {
    Float16 units[kStripWidth];
    int8_t multiples[16][kStripWidth];
  };
  static int64_t bytes(Dtype) { return sizeof(Record); }

  INLINE ByteScales(const char* record, Dtype)
      : record_(*reinterpret_cast<const Record*>(record)) {}

  INLINE Scaling at(int64_t cell, int column) const {
    const Floats unit = load(record_.units + column);
    return {unit * load(record_.multiples[2 * cell] + column),
            unit * load(record_.multiples[2 * cell + 1] + column), Floats{}};
  }

 private:
  const Record& record_;
};
