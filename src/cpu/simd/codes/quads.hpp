#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/vector.hpp"

// How the bits that linear/packing.hpp describes become numbers. A decoder's value(codes, channel,
// slot) covers kLanes channels from `channel`, and is (the code's value − kCentre) / kFactor.
// `codes` points at a multiple of kPeriod slots, and `slot` counts from there.
namespace bitkiln::cpu::BITKILN_ISA {

constexpr uint32_t kEachByte = 0x01010101;

// Callers unroll their loops so that `byte` is a constant. Decoding is quicker if `quad` is one
// too.
struct Slot {
  unsigned quad;
  int byte;

  BITKILN_INLINE Slot(int slot) : quad(static_cast<unsigned>(slot) / 4), byte(slot & 3) {}
  BITKILN_INLINE Slot(unsigned its_quad, int its_byte) : quad(its_quad), byte(its_byte) {}
};

template <int kWidth>
struct Quads {
  static constexpr int kBits = kWidth;
  static constexpr int kPeriod = kBits % 2 == 0 ? kChunk : 2 * kChunk;
  static constexpr int kChannelBytes = 4;
  static constexpr bool kRounds = false;
  static constexpr bool kSubtracts = false;
  static constexpr bool kTakesTable = false;

  // Where a quad starts. If it does not fit the bytes of that word, the rest is in the next.
  struct Place {
    const std::byte* word;
    unsigned shift;

    BITKILN_INLINE Place(const std::byte* codes, int channel, Slot slot)
        : word(codes + (size_t{slot.quad * kBits / 8} * kPanel + channel) * 4),
          shift(slot.quad * kBits % 8) {}

    BITKILN_INLINE bool fits() const { return 8 % kBits == 0 || shift + kBits <= 8; }
    BITKILN_INLINE U32 rest() const {
      return load<U32>(word + ptrdiff_t{kPanel} * 4) << (8 - shift);
    }
  };

  // The quad of `slot` from byte `first_byte` on, with other codes' bits above each of its own.
  BITKILN_INLINE static U32 unmasked(const std::byte* codes, int channel, Slot slot,
                                     int first_byte) {
    const Place place(codes, channel, slot);
    U32 bits = load<U32>(place.word) >> place.shift;
    if (!place.fits()) {
      const U32 high = place.rest();
      bits = high ^ ((bits ^ high) & kEachByte * (0xFFU >> place.shift));
    }
    return bits >> (8 * first_byte);
  }

  BITKILN_INLINE static U32 quad(const std::byte* codes, int channel, Slot slot) {
    constexpr uint32_t kMask = kEachByte * ((1U << kBits) - 1);
    const Place place(codes, channel, slot);
    const U32 low = load<U32>(place.word) >> place.shift;
    if (place.fits()) return low & kMask;
    const uint32_t in_low = kEachByte * (0xFFU >> place.shift);
    return (low & in_low) | (place.rest() & (kMask ^ in_low));
  }

  // A register of floats holds the value of every code, and a permutation ignores the bits above.
  static constexpr bool kLooksUp = 1 << kBits <= kLanes;

  BITKILN_INLINE static F32 look_up(F32 table, const std::byte* codes, int channel, Slot slot) {
    return permute(table, unmasked(codes, channel, slot, slot.byte));
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
