// The pieces that every stored format is made of: levels of a few bits, and records of scales.
#pragma once

#include "matrix.h"

// The inputs whose weights are unpacked together, and whose activations share a scale.
constexpr int kCellInputs = 32, kCellQuads = kCellInputs / 4;

// One vector of columns by 32 inputs. Unpacked, it is eight *quads*: vectors whose lanes hold the
// levels of four inputs, a byte each. The first quads lie in the low bits of the stored bytes,
// and the others, end to end, in the bits above those.
template <int Bits>
struct Levels {
  Words stored[Bits];

  INLINE void unpack(Words (&quads)[kCellQuads]) const {
    Words loaded[Bits];
    UNROLL for (int v = 0; v < Bits; ++v) loaded[v] = in_register(stored[v]);
    UNROLL for (int q = 0; q < kCellQuads; ++q) {
      quads[q] = q < Bits ? loaded[q] & mask(0, Bits) : Words{};
    }
    for_each_piece([&](int q, int v, int shift, uint32_t bits) INLINE_LAMBDA {
      quads[q] |= loaded[v] >> shift & bits;
    });
  }

  INLINE void pack(const Words (&quads)[kCellQuads]) {
    UNROLL for (int v = 0; v < Bits; ++v) stored[v] = quads[v];
    for_each_piece([&](int q, int v, int shift, uint32_t bits) INLINE_LAMBDA {
      stored[v] |= (quads[q] & bits) << shift;
    });
  }

 private:
  static constexpr uint32_t mask(int first, int count) {
    return (((1u << count) - 1) << first) * 0x01010101;
  }

  // Calls `body` for the `bits` of each later quad that lie, shifted up, in each stored vector.
  template <class Body>
  static INLINE void for_each_piece(Body body) {
    constexpr int kSpare = 8 - Bits;
    UNROLL for (int q = Bits; q < kCellQuads; ++q) {
      UNROLL for (int v = 0; v < Bits; ++v) {
        const int of_quad = (q - Bits) * Bits, of_vector = v * kSpare;
        const int begin = std::max(of_quad, of_vector);
        const int count = std::min(of_quad + Bits, of_vector + kSpare) - begin;
        if (count > 0) body(q, v, Bits + of_quad - of_vector, mask(begin - of_quad, count));
      }
    }
  }
};

// One vector of columns by 32 inputs, in FP8.
struct Float8s {
  Float8 values[kCellInputs][kLanes];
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
    Levels<6> multiples;  // The bytes of a `Multiples`.
  };
  static int64_t bytes(Dtype) { return sizeof(Record); }

  INLINE SixBitScales(const char* bytes, Dtype) {
    const auto& record = *reinterpret_cast<const Record*>(bytes);
    record.multiples.unpack(multiples_);
    UNROLL for (int column = 0; column < kStripWidth; column += kLanes) {
      store(scale_units_ + column, load(record.scale_units + column));
      store(min_units_ + column, -load(record.min_units + column));
    }
  }

  INLINE Scaling at(int64_t cell, int column) const {
    const auto& [multiples, scale_units, min_units] = *opaque(this);  // Registers are scarce.
    const auto* scales = reinterpret_cast<const int8_t*>(multiples) + cell * kStripWidth + column;
    return {load(scale_units + column) * load(scales), Floats{},
            load(min_units + column) * load(scales + sizeof(Multiples::scales))};
  }

 private:
  Words multiples_[kCellQuads];
  float scale_units_[kStripWidth], min_units_[kStripWidth];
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
