#pragma once

#include "cuda/kernels/codes/decode.cuh"

// The same records as operands of the 8-bit tensor cores, with the weights' values untouched.
//
// One instruction takes two steps. A lane's four bytes of a row and step are its slots 2q, 2q + 8,
// 2q + 1 and 2q + 9, where q = lane % 4, and x is stored in that order too.
namespace bitkiln::cuda {

template <bool kIntegers>
struct ByteSum {
  using Type = float;
};

template <>
struct ByteSum<true> {
  using Type = int;
};

// A block is multiplied in *passes*, each with sums of its own, which are then scaled.
template <RecordFormat kFormat>
struct ByteDecoder : Decoder<kFormat, Real::kF16, Scaling::kSums> {
  using Base = Decoder<kFormat, Real::kF16, Scaling::kSums>;
  using Sum = typename ByteSum<Base::kIntegers>::Type;

  static constexpr bool kCentred =
      !kFormat.has_zero_points && kFormat.zero_point == 1 << (kFormat.bits - 1);
  static constexpr bool kHighNibbles =
      Base::kIntegers && kFormat.bits == 4 && kCentred && !kFormat.rounds_to_int8;
  // Where code − zero does not fit a byte, the zero points take a pass of their own.
  static constexpr int kTerms = Base::kIntegers && kFormat.bits == 8 && !kCentred ? 2 : 1;
  static constexpr int kPasses = kFormat.units() * kTerms;
  static constexpr int kPassInstructions = pieces(Base::kUnitSteps, 2);

  // Which 32 slots of the block a pass's instruction takes.
  static constexpr int quarter(int pass, int instruction) {
    return pass / kTerms * Base::kUnitSteps / 2 + instruction;
  }

  BITKILN_INLINE void decode(int pass, int instruction, u32 (&operand)[4]) const {
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int step = 2 * quarter(pass, instruction) + i / 2;
      const int unit = step / Base::kUnitSteps;
      operand[i] = unit != pass / kTerms ? 0
                   : pass % kTerms == 0  ? weights(step, i % 2)
                                         : zero_point(unit, i % 2) * kEachByte ^ kSigns;
    }
  }

  BITKILN_INLINE float pass_scale(int pass, int row) const {
    const float gain = kHighNibbles ? 1.0F / 16 : pass % kTerms == 0 ? 1 : -1;
    if constexpr (Base::kHasScales) return gain * this->scale(pass / kTerms, row);
    return gain;
  }

 private:
  static constexpr u32 kEachByte = 0x01010101;
  static constexpr u32 kSigns = 0x80 * kEachByte;

  BITKILN_INLINE u32 zero_point(int unit, int row) const {
    constexpr int kBits = kFormat.zero_bits();
    if constexpr (kBits == 0) return kFormat.zero_point;
    return take_bits(this->record.zeros, (2 * unit + row) * kBits, kBits);
  }

  BITKILN_INLINE u32 codes(int step, int row) const {
    const u32* words = this->record.codes;
    if constexpr (kFormat.bits == 8) {
      return words[2 * step + row];
    } else if constexpr (kFormat.bits == 4) {
      return words[step] >> 4 * row & 0xF * kEachByte;
    } else {
      using Integers = typename Base::Integers;
      const int pair = 4 * step + row;
      return Integers::masked(words, pair) >> Integers::place(pair) |
             Integers::masked(words, pair + 2) >> Integers::place(pair + 2) << 8;
    }
  }

  BITKILN_INLINE u32 weights(int step, int row) const {
    if constexpr (kFormat.rounds_to_int8) {
      // With 256 added, a subnormal's low byte is the integer in two's complement.
      using Half = typename Base::Type;
      u32 halves[4];
      Base::decode(step, halves);
      return pick_bytes(Half::add(halves[row], twice(256)), Half::add(halves[row + 2], twice(256)),
                        0x6240);
    } else if constexpr (kHighNibbles) {
      return mask_and_flip(this->record.codes[step] << 4 * (1 - row), 0xF0 * kEachByte, kSigns);
    } else if constexpr (!Base::kIntegers) {
      return codes(step, row);
    } else if constexpr (kFormat.bits == 8) {
      return codes(step, row) ^ kSigns;
    } else {
      // With 128 added, no byte borrows from the next.
      const u32 offset = kSigns - zero_point(step / Base::kUnitSteps, row) * kEachByte;
      return (codes(step, row) + offset) ^ kSigns;
    }
  }
};

}  // namespace bitkiln::cuda
