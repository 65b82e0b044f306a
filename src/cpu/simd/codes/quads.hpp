#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/vector.hpp"

// How the bits that linear/packing.hpp describes become numbers. A decoder's value(codes, channel,
// slot) covers kLanes channels from `channel`, and is (the code's value − kCentre) / kFactor.
// `codes` points at a multiple of kPeriod slots, and `slot` counts from there: callers unroll their
// loops so that it is a constant.
namespace bitkiln::cpu::BITKILN_ISA {

constexpr uint32_t kEachByte = 0x01010101;

template <int kWidth>
struct Quads {
  static constexpr int kBits = kWidth;
  static constexpr int kPeriod = kBits % 2 == 0 ? kChunk : 2 * kChunk;
  static constexpr int kChannelBytes = 4;
  static constexpr bool kRounds = false;
  static constexpr bool kSubtracts = false;
  static constexpr bool kTakesTable = false;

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

}  // namespace bitkiln::cpu::BITKILN_ISA
