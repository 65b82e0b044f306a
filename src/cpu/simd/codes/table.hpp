#pragma once

#include "cpu/simd/codes/quads.hpp"

namespace bitkiln::cpu::BITKILN_ISA {

// Element::kTable. Its values need not fit a narrower type, so only the fp32 engine has it.
struct TableCodes : Quads<4> {
  static constexpr bool kTakesTable = true;
  static constexpr bool kDecodesWholeQuads = kLanes < kTableEntries;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 1;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot,
                                  const CodeValueTable* table) {
    if constexpr (kTableEntries <= kLanes) {
      return look_up(load<F32>(table->values), codes, channel, slot);
    } else {
      return from_planes(*table, codes, channel, slot);
    }
  }

 private:
  // Where no register holds the table, each byte of a quad's floats is looked up on its own. The
  // four slots of the quad share all but the last step.
  BITKILN_INLINE static F32 from_planes(const CodeValueTable& table, const std::byte* codes,
                                        int channel, Slot slot) {
    const Place place(codes, channel, slot);
    // Interleaving leaves each four bytes in a vector of their own, so they must be of one slot.
    const U32 by_slot = (lane_numbers() & 3) * kEachByte + 0x0C080400;
    const auto word = as<U32>(shuffle(load<Bytes>(place.word), as<Bytes>(by_slot)));
    const auto index = as<Bytes>(word >> place.shift & kEachByte * 15);
    const auto half = [&](int plane) __attribute__((always_inline)) {
      return interleave_bytes(shuffle(load<Bytes>(table.planes[plane]), index),
                              shuffle(load<Bytes>(table.planes[plane + 1]), index), slot.byte / 2);
    };
    return as<F32>(interleave_halves(half(0), half(2), slot.byte % 2));
  }
};

// If the values are int8, one shuffle looks up a whole quad.
struct ByteTableCodes : Quads<4> {
  static constexpr bool kTakesTable = true;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 0x1p-24F;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, Slot slot,
                                  const CodeValueTable* table) {
    const Bytes values = shuffle(load<Bytes>(table->bytes), as<Bytes>(quad(codes, channel, slot)));
    return to_float(byte_on_top(as<U32>(values), slot.byte));
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
