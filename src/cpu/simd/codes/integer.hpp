#pragma once

#include "cpu/simd/codes/quads.hpp"

namespace bitkiln::cpu::BITKILN_ISA {

// Centred on the usual zero point, so that symmetric weights need no correction.
template <int kBits>
struct IntegerCodes : Quads<kBits> {
  using Base = Quads<kBits>;
  static constexpr int kCentre = 1 << (kBits - 1);
  static constexpr float kFactor = Base::kLooksUp ? 1 : 0x1p-24F;

  BITKILN_INLINE static F32 value_of(U32 code) {
    return to_float((code & (2 * kCentre - 1)) - kCentre) * (1 / kFactor);
  }

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot) {
    if constexpr (Base::kLooksUp) {
      return Base::look_up(value_of(lane_numbers()), codes, channel, slot);
    } else {
      const Bytes centred = as<Bytes>(Base::quad(codes, channel, slot)) - uint8_t{kCentre};
      return to_float(byte_on_top(as<U32>(centred), slot.byte));
    }
  }
};

// Integers with any other zero points, which each function takes in all four bytes of a lane. A
// weight of zero becomes an operand of zero, and so adds no error, however large its input.
template <int kBits>
struct OffCentreCodes : Quads<kBits> {
  static constexpr bool kSubtracts = true;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 0x1p-24F;

  // A quad of code − zero point, as signed bytes.
  BITKILN_INLINE static U32 differences(const std::byte* codes, int channel, Slot slot,
                                        U32 zero_points) {
    return as<U32>(as<Bytes>(Quads<kBits>::quad(codes, channel, slot)) - as<Bytes>(zero_points));
  }

  // From the low five bits of a difference, which are all that codes of up to four bits need.
  BITKILN_INLINE static F32 value_of(U32 difference) {
    return to_float(as<I32>(difference << 27) >> 3);
  }

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot, U32 zero_points) {
    return to_float(byte_on_top(differences(codes, channel, slot, zero_points), slot.byte));
  }
};

// These differences do not fit a byte, so the zero points come as floats.
template <>
struct OffCentreCodes<8> : Quads<8> {
  static constexpr bool kSubtracts = true;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 1;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot, U32 zero_points) {
    const U32 all = quad(codes, channel, slot);
    const auto byte = static_cast<uint32_t>(slot.byte);
    const U32 picks = (lane_numbers() & 3) * 4 + (0x80808000 + byte);
    const U32 code = byte == 3 ? all >> 24 : as<U32>(shuffle(as<Bytes>(all), as<Bytes>(picks)));
    return to_float(byte == 0 ? all & 255 : code) - as<F32>(zero_points);
  }
};

// MatrixFormat::rounds_to_int8. Its weights depend on the unit's tables, so it has no value().
template <int kBits>
struct RoundedCodes : Quads<kBits> {
  using Inner = IntegerCodes<kBits>;
  static constexpr int kCentre = Inner::kCentre;
  static constexpr bool kRounds = true;

  // Floats of this size have no fraction, so adding it rounds to the nearest even integer.
  static constexpr float kRounder = 0x1.8p23F;

  BITKILN_INLINE static F32 weight(F32 centred_code, F32 scale, F32 offset) {
    const F32 rounded = fma(centred_code - offset, scale, splat(kRounder));
    return min(splat(kRounder + 127), max(splat(kRounder - 128), rounded)) - kRounder;
  }

  // The same plus 128, as an integer, if the scale is finite.
  BITKILN_INLINE static U32 raised_weight(F32 centred_code, F32 scale, F32 offset) {
    const auto least = as<I32>(splat(kRounder));
    const auto bits = as<I32>(fma(centred_code - offset, scale, splat(kRounder + 128)));
    return as<U32>(min(max(bits, least), least + 255)) & 255;
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
