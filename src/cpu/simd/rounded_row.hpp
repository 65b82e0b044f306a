#pragma once

#include "cpu/simd/codes.hpp"
#include "cpu/simd/tile.hpp"

// Four-bit codes that round (see RoundedCodes), as operands of byte products.
namespace bitkiln::cpu::BITKILN_ISA {

// Byte i of each channel's word is the operand of code 4 · quarter + i. Where operands must be
// unsigned, that is its weight plus 128.
BITKILN_INLINE U32 rounded_operands(int quarter, F32 scale, F32 offset) {
  using Codes = RoundedCodes<4>;
  U32 word{};
  BITKILN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const F32 code = splat(static_cast<float>(4 * quarter + i - Codes::kCentre));
    word |= Codes::raised_weight(code, scale, offset) << 8 * i;
  }
  return kDotsSignedCodes ? word ^ kEachByte * 128 : word;
}

// A byte cannot tell of a scale that is not finite, so sums are multiplied by this.
BITKILN_INLINE F32 one_or_nan(F32 scale) { return fma(scale, F32{}, splat(1.0F)); }

// Transposes the four lanes in each 16 bytes of four vectors.
BITKILN_INLINE void transpose_quartets(U32 (&v)[4]) {
  const U32 low[2] = {interleave_low(v[0], v[2]), interleave_low(v[1], v[3])};
  const U32 high[2] = {interleave_high(v[0], v[2]), interleave_high(v[1], v[3])};
  v[0] = interleave_low(low[0], low[1]);
  v[1] = interleave_high(low[0], low[1]);
  v[2] = interleave_low(high[0], high[1]);
  v[3] = interleave_high(high[0], high[1]);
}

constexpr int kRoundedStep = 32;  // the slots in four words of a channel

// Each 16 bytes of `table` hold one channel's operands, and those of codes[step] its codes. The
// channel's sum is that of its four lanes in the result.
BITKILN_INLINE U32 dot_looked_up(U32 table, const U32* codes, const U32 (*x)[2], int steps) {
  const auto look_up = [](U32 operands, U32 nibbles) __attribute__((always_inline)) {
    return as<U32>(shuffle(as<Bytes>(operands), as<Bytes>(nibbles & kEachByte * 15)));
  };
#if BITKILN_HAS_BYTE_DOT
  I32 sums[2] = {};
  for (int step = 0; step < steps; ++step) {
    sums[0] = dot_bytes(sums[0], look_up(table, codes[step]), x[step][0]);
    sums[1] = dot_bytes(sums[1], look_up(table, codes[step] >> 4), x[step][1]);
  }
  return as<U32>(sums[0] + sums[1]);
#else
  // Sixteen bits hold a whole span's products with one nibble of the operands.
  const U32 low_nibbles = table & kEachByte * 15;
  const U32 high_nibbles = table >> 4 & kEachByte * 15;
  PairSums low{};
  PairSums high{};
  for (int step = 0; step < steps; ++step) {
    BITKILN_UNROLL
    for (int half = 0; half < 2; ++half) {
      low += dot_byte_pairs(look_up(low_nibbles, codes[step] >> 4 * half), x[step][half]);
      high += dot_byte_pairs(look_up(high_nibbles, codes[step] >> 4 * half), x[step][half]);
    }
  }
  return as<U32>(add_pairs(low, 1) + add_pairs(high, 16));
#endif
}

// One row, in units of whole steps. The codes are transposed so that 16 bytes belong to one
// channel, and a single shuffle then finds all of their operands.
inline void multiply_rounded_row(const SpanProduct& shared) {
  constexpr int kSteps = kSpan / kRoundedStep;
  constexpr ptrdiff_t kWordBytes = ptrdiff_t{4} * kPanel;
  const SpanProduct product = shared;  // which the stores below cannot alias
  U32 x[kSteps][2];                    // the cells that meet the low nibbles, and the high
  for (int step = 0; step < product.slots / kRoundedStep; ++step) {
    BITKILN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t* cells = product.x + (8 * step + half);
      x[step][half] = interleave_low(interleave_low(splat(cells[0]), splat(cells[4])),
                                     interleave_low(splat(cells[2]), splat(cells[6])));
    }
  }
  const int steps = product.unit / kRoundedStep;
  const std::byte* ahead = product.codes + kPrefetchDistance;
  for (int unit = 0; unit * product.unit < product.slots; ++unit) {
    for (int channel = 0; channel < kPanel; channel += kLanes) {
      U32 codes[4][kSteps];
      U32 quartet[4];
      for (int step = 0; step < steps; ++step, ahead += sizeof(quartet)) {
        prefetch_lines<sizeof(quartet)>(ahead, product.streams_into_l2);
        const std::byte* words = product.codes + 4 * (kWordBytes * (unit * steps + step) + channel);
        BITKILN_UNROLL
        for (int i = 0; i < 4; ++i) quartet[i] = load<U32>(words + i * kWordBytes);
        transpose_quartets(quartet);
        BITKILN_UNROLL
        for (int i = 0; i < 4; ++i) codes[i][step] = quartet[i];
      }
      const int entry = unit * kPanel + channel;
      const auto scale = load<F32>(product.inner_scales + entry);
      const auto offset = load<F32>(product.inner_offsets + entry);
      BITKILN_UNROLL
      for (int i = 0; i < 4; ++i) quartet[i] = rounded_operands(i, scale, offset);
      transpose_quartets(quartet);
      BITKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        quartet[i] = dot_looked_up(quartet[i], codes[i], x + ptrdiff_t{unit} * steps, steps);
      }
      transpose_quartets(quartet);
      const auto sum = as<I32>(quartet[0] + quartet[1] + quartet[2] + quartet[3]);
      add_unit<!kDotsSignedCodes>(to_float(sum), product.terms[unit], one_or_nan(scale),
                                  splat(128.0F), product.sums + channel);
    }
  }
}

}  // namespace bitkiln::cpu::BITKILN_ISA
