// Dot products of bytes, four in each lane. They are exact, so every path gives the same sums.
#pragma once

#include "numerics.h"

// Each lane holds a *quad*: the weights of four inputs, or those inputs, which lie in [-127, 127].
//
// VNNI multiplies quads in one instruction, but wants one side unsigned. Elsewhere 8-bit weights go
// in two passes over 16-bit numbers. Two neighbouring bytes, the first unsigned, read as
// `first + 256 second`. One pass multiplies that by the first input. The other multiplies `second`
// by what is then missing: the second input less 256 times the first.
constexpr int kBytePasses = kHasVnni ? 1 : 2;
// Flipping these bits of a quad adds 128 to the weights that are read as unsigned.
constexpr uint32_t kUnsignedBits = kHasVnni ? 0x80808080 : 0x00800080;

// By how much that raises a dot product, given its inputs summed lane by lane.
INLINE int32_t unsigned_excess(Words sums) {
  return 128 * reduce(kHasVnni ? sums : sums & Words((lane_numbers() & 1) - 1), kAdd);
}

// Writes what each pass multiplies by.
template <int Passes, int Count>
INLINE void store_factors(int8_t (&factors)[Passes][Count], const Words (&inputs)[Count / kLanes]) {
  store_as_bytes(factors[0], inputs);
  if constexpr (Passes == 2) {
    using Pairs = int16_t __attribute__((vector_size(std::min(Count, 4 * kLanes))));
    using UnsignedPairs = uint16_t __attribute__((vector_size(sizeof(Pairs))));
    UNROLL for (int at = 0; at < Count; at += sizeof(Pairs)) {
      const auto both = read<Pairs>(factors[0] + at), raised = Pairs(UnsignedPairs(both) << 8);
      const Pairs first = raised >> 8, rest = (both >> 8) - raised;
      std::memcpy(factors[0] + at, &first, sizeof first);
      std::memcpy(factors[1] + at, &rest, sizeof rest);
    }
  }
}

INLINE Ints weights_of_pass(Ints quads, int pass) { return pass ? Ints(Shorts(quads) >> 8) : quads; }

INLINE Ints dot_bytes(Ints weights, Ints factors, Ints sum) {
  if constexpr (kHasVnni) return add_quad_products(sum, weights, factors);
  return in_register(Ints(Words(sum) + Words(dot_shorts(Shorts(weights), Shorts(factors)))));
}

// Sums the products of a run of quads, to which `total` adds `kRounderBits`. Levels of under 8 bits
// are unsigned, and stand for themselves less a `centre`.
//
// Without VNNI those are summed in 16 bits. Sums of 5 and 6 bits may wrap on the way, but they
// start from what the centre takes off, and so end within range.
template <int Bits>
struct LevelSum {
  static constexpr bool kInShorts = Bits < 8 && !kHasVnni, kWraps = kInShorts && Bits > 4;
  static constexpr int kPasses = Bits == 8 ? kBytePasses : 1;

  // Gives the `first` that the others take, from the run's inputs summed lane by lane.
  static INLINE int32_t first_of(Words sums, uint32_t centre) {
    if (Bits == 8) return kRounderBits - unsigned_excess(sums);
    if (!kWraps) return kRounderBits - centre * reduce(sums, kAdd);
    const uint32_t both = reduce((lane_numbers() & 2) == 0 ? sums : sums << 16, kAdd);
    return (-centre * both & 0xffff) | -centre * ((both + 0x8000) & 0xffff0000);
  }

  static INLINE Ints start(const int32_t* first, Ints levels, Ints factors) {
    if (kInShorts && !kWraps) return in_register(Ints(dot_pairs(levels, factors)));
    return add(repeat<Ints, int32_t>(first), levels, factors);
  }

  static INLINE Ints add(Ints sum, Ints levels, Ints factors) {
    using Wrapping = uint16_t __attribute__((vector_size(sizeof sum)));
    if (!kInShorts) return dot_bytes(levels, factors, sum);
    return in_register(Ints(Wrapping(sum) + Wrapping(dot_pairs(levels, factors))));
  }

  static INLINE Ints total(const int32_t* first, Ints sum) {
    if (!kInShorts) return sum;
    const Ints joined = dot_shorts(Shorts(sum), Shorts{} + 1);
    return in_register(joined + (kWraps ? Ints{} + kRounderBits : repeat<Ints, int32_t>(first)));
  }
};

// An integer sum that started from `kRounderBits` reads as the float `kRounder + sum`, so one
// fused multiply-add both converts and scales it. The scale may have 22 significant bits.
INLINE Floats scale_sum(Ints sum, Floats scale) {
  if constexpr (!kFusedMadd) return (Floats(sum) - kRounder) * scale;
  return madd(Floats(sum), scale, scale * -kRounder);
}
