#pragma once

#include "cpu/simd/codes/quads.hpp"

namespace bitkiln::cpu::BITKILN_ISA {

// Element::kTable. Its values need not fit a narrower type, so only the fp32 engine has it.
struct TableCodes : Quads<4> {
  static constexpr bool kTakesTable = true;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 1;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot,
                                  const CodeValueTable* table) {
    return entry<kTableEntries>(table->values, unmasked(codes, channel, slot, slot % 4));
  }

 private:
  // A table that fills several registers is halved by the top bit of the index.
  template <int kEntries>
  BITKILN_INLINE static F32 entry(const float* table, U32 index) {
    if constexpr (kEntries <= kLanes) {
      return permute(load<F32>(table), index);
    } else {
      const F32 low = entry<kEntries / 2>(table, index);
      const F32 high = entry<kEntries / 2>(table + kEntries / 2, index);
      return as<I32>(index << (32 - __builtin_ctz(kEntries))) < 0 ? high : low;
    }
  }
};

// Where no register holds the floats, one shuffle looks up a whole quad of a table of int8.
struct ByteTableCodes : Quads<4> {
  static constexpr bool kTakesTable = true;
  static constexpr int kCentre = 0;
  static constexpr float kFactor = 0x1p-24F;

  BITKILN_INLINE static F32 value(const std::byte* codes, int channel, int slot,
                                  const CodeValueTable* table) {
    const Bytes values = shuffle(load<Bytes>(table->bytes), as<Bytes>(quad(codes, channel, slot)));
    return to_float(byte_on_top(as<U32>(values), slot % 4));
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
