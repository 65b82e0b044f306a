#pragma once

#include "cpu/simd/codes/quads.hpp"

namespace bitkiln::cpu::BITKILN_ISA {

// Twice each value is a small integer.
struct E2M1Codes : Quads<4> {
  static constexpr int kCentre = 0;
  static constexpr float kFactor = kLooksUp ? 0.5F : 0x1p-25F;

  BITKILN_INLINE static Bytes doubled(U32 codes) {
    constexpr uint32_t kValues[] = {0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC};
    U32 table{};
    BITKILN_UNROLL
    for (int i = 0; i < kLanes; ++i) table[i] = kValues[i % 4];
    return shuffle(as<Bytes>(table), as<Bytes>(codes));
  }

  BITKILN_INLINE static F32 value_of(U32 code) {
    return to_float(as<I32>(doubled((code & 15) << 24)) >> 24);
  }

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot) {
    if constexpr (kLooksUp) return look_up(value_of(lane_numbers()), codes, channel, slot);
    return to_float(byte_on_top(as<U32>(doubled(quad(codes, channel, slot))), slot.byte));
  }
};

// These go by way of fp16, whose conversion is as fast for subnormals as for other numbers.
template <Element kElement>
struct ByteFloatCodes {
  static constexpr int kBits = 8;
  static constexpr int kPeriod = kChunk;
  static constexpr int kChannelBytes = 2;
  static constexpr bool kRounds = false;
  static constexpr bool kSubtracts = false;
  static constexpr bool kTakesTable = false;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = kElement == Element::kE4M3       ? 256
                                   : kElement == Element::kE4M3Fnuz ? 128
                                                                    : 1;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot) {
    const I16 pairs =
        load<I16>(codes + ((size_t{slot.quad} * 2 + slot.byte / 2) * kPanel + channel) * 2);
    return from_shifted(byte_times_128(pairs, slot.byte % 2));
  }

  // From a code that was extended by its sign and shifted left by 7.
  BITKILN_INLINE static F32 from_shifted(I16 code) {
    if constexpr (kElement == Element::kE5M2) {
      return from_half(code << 1);
    } else if constexpr (kElement == Element::kE5M2Fnuz) {
      // Its top exponent is finite, so halve it: by the exponent, or by a shift where that runs
      // out.
      const I16 magnitude = code & 0x3F80;
      return from_half(max<I16>(magnitude, (magnitude - 0x200) << 1) | (code & int16_t{-0x8000}));
    } else {
      return from_half(code & int16_t{~0x4000});
    }
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
