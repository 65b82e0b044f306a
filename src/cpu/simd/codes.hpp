#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/vector.hpp"

// How the bits that layout.hpp describes become numbers. A decoder's value(codes, channel, slot)
// covers kLanes channels from `channel`, and is (the code's value − kCentre) / kFactor. `codes`
// points at a multiple of kPeriod slots, and `slot` counts from there: callers unroll their loops
// so that it is a constant.
namespace bitkiln::cpu::BITKILN_ISA {

constexpr uint32_t kEachByte = 0x01010101;

template <int kWidth>
struct Quads {
  static constexpr int kBits = kWidth;
  static constexpr int kPeriod = kBits % 2 == 0 ? kChunk : 2 * kChunk;
  static constexpr int kChannelBytes = 4;
  static constexpr bool kRounds = false;
  static constexpr bool kSubtracts = false;

  // The quad of `slot` from byte `first_byte` on, with other codes' bits above each of its own.
  BITKILN_INLINE static U32 unmasked(const std::byte* codes, int channel, int slot,
                                     int first_byte) {
    const int position = slot / 4 * kBits;
    const std::byte* word = codes + ptrdiff_t{position / 8 * kPanel + channel} * 4;
    const int shift = position % 8;
    if (shift + kBits <= 8) return load<U32>(word) >> (shift + 8 * first_byte);
    const U32 low = load<U32>(word) >> shift;
    const U32 high = load<U32>(word + ptrdiff_t{kPanel} * 4) << (8 - shift);
    return (high ^ ((low ^ high) & kEachByte * (0xFFU >> shift))) >> (8 * first_byte);
  }

  BITKILN_INLINE static U32 quad(const std::byte* codes, int channel, int slot) {
    return unmasked(codes, channel, slot, 0) & kEachByte * ((1U << kBits) - 1);
  }

  // A register of floats holds the value of every code, and a permutation ignores the bits above.
  static constexpr bool kLooksUp = 1 << kBits <= kLanes;

  BITKILN_INLINE static F32 look_up(F32 table, const std::byte* codes, int channel, int slot) {
    return permute(table, unmasked(codes, channel, slot, slot % 4));
  }
};

// Centred on the usual zero point, so that symmetric weights need no correction.
template <int kBits>
struct IntegerCodes : Quads<kBits> {
  using Base = Quads<kBits>;
  static constexpr int kCentre = 1 << (kBits - 1);
  static constexpr float kFactor = Base::kLooksUp ? 1 : 0x1p-24F;

  BITKILN_INLINE static F32 value_of(U32 code) {
    return to_float((code & (2 * kCentre - 1)) - kCentre) * (1 / kFactor);
  }

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot) {
    if constexpr (Base::kLooksUp) {
      return Base::look_up(value_of(lane_numbers()), codes, channel, slot);
    } else {
      const Bytes centred = as<Bytes>(Base::quad(codes, channel, slot)) - uint8_t{kCentre};
      return to_float(byte_on_top(as<U32>(centred), slot % 4));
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
  BITKILN_INLINE static U32 differences(const std::byte* codes, int channel, int slot,
                                        U32 zero_points) {
    return as<U32>(as<Bytes>(Quads<kBits>::quad(codes, channel, slot)) - as<Bytes>(zero_points));
  }

  // From the low five bits of a difference, which are all that codes of up to four bits need.
  BITKILN_INLINE static F32 value_of(U32 difference) {
    return to_float(as<I32>(difference << 27) >> 3);
  }

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot, U32 zero_points) {
    return to_float(byte_on_top(differences(codes, channel, slot, zero_points), slot % 4));
  }
};

// These differences do not fit a byte, so the zero points come as floats.
template <>
struct OffCentreCodes<8> : Quads<8> {
  static constexpr bool kSubtracts = true;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 1;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot, U32 zero_points) {
    const U32 all = quad(codes, channel, slot);
    const auto byte = static_cast<uint32_t>(slot % 4);
    const U32 picks = (lane_numbers() & 3) * 4 + (0x80808000 + byte);
    const U32 code = byte == 3 ? all >> 24 : as<U32>(shuffle(as<Bytes>(all), as<Bytes>(picks)));
    return to_float(byte == 0 ? all & 255 : code) - as<F32>(zero_points);
  }
};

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

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot) {
    if constexpr (kLooksUp) return look_up(value_of(lane_numbers()), codes, channel, slot);
    return to_float(byte_on_top(as<U32>(doubled(quad(codes, channel, slot))), slot % 4));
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
  static constexpr int kCentre = 0;
  static constexpr float kFactor = kElement == Element::kE4M3       ? 256
                                   : kElement == Element::kE4M3Fnuz ? 128
                                                                    : 1;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot) {
    const I16 pairs = load<I16>(codes + ptrdiff_t{slot / 2 * kPanel + channel} * 2);
    return from_shifted(byte_times_128(pairs, slot % 2));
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

// Make::of<Codes>() for the decoder of integers of this width.
template <class Make, template <int> class Codes = IntegerCodes, int kBits = 8>
SpanKernel integer_kernel(int bits) {
  if constexpr (kBits > 1) {
    if (bits < kBits) return integer_kernel<Make, Codes, kBits - 1>(bits);
  }
  return Make::template of<Codes<kBits>>();
}

// The same for any element but a trellis, which has no decoder of this kind.
template <class Make>
SpanKernel scalar_kernel(Element element, int bits) {
  switch (element) {
    case Element::kInteger:
      return integer_kernel<Make>(bits);
    case Element::kE2M1:
      return Make::template of<E2M1Codes>();
    case Element::kE4M3:
      return Make::template of<ByteFloatCodes<Element::kE4M3>>();
    case Element::kE5M2:
      return Make::template of<ByteFloatCodes<Element::kE5M2>>();
    case Element::kE4M3Fnuz:
      return Make::template of<ByteFloatCodes<Element::kE4M3Fnuz>>();
    case Element::kE5M2Fnuz:
      return Make::template of<ByteFloatCodes<Element::kE5M2Fnuz>>();
    default:
      return {};
  }
}

// The same for an engine whose sums are floats, from which no offset can be subtracted exactly.
template <class Make>
SpanKernel kernel_without_offsets(const CodeKind& kind) {
  if (!kind.off_centre) return scalar_kernel<Make>(kind.element, kind.bits);
  SpanKernel kernel = integer_kernel<Make, OffCentreCodes>(kind.bits);
  kernel.subtracts_zero_points = true;
  kernel.repeats_zero_points = kind.bits < 8;
  return kernel;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
