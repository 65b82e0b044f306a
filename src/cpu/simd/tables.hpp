#pragma once

#include "cpu/simd/codes/minifloat.hpp"
#include "cpu/simd/kernels.hpp"
#include "cpu/simd/pieces.hpp"

// Turns a panel's stored scales and zero points into floats.
namespace bitkiln::cpu::BITKILN_ISA {

struct UnitRange {
  ptrdiff_t first;
  ptrdiff_t end;
};

// Fills table[units][kPanel] with entries(unit, channel).
template <class Entries>
BITKILN_INLINE void fill_table(UnitRange units, float* table, Entries entries) {
  for (ptrdiff_t unit = units.first; unit < units.end; ++unit, table += kPanel) {
    BITKILN_UNROLL
    for (int c = 0; c < kPanel; c += kLanes) store<F32>(table + c, entries(unit, c));
  }
}

// A table is read a few lines at a time, too slowly for the hardware to see a stream in it. A run
// of panels starts with as many misses as this looks ahead, so it looks no further than it must.
struct StoredTable {
  static constexpr ptrdiff_t kSpansAhead = 4;

  const std::byte* first;
  ptrdiff_t units_ahead;

  BITKILN_INLINE static StoredTable of(const std::byte* first, int span_units, UnitRange read) {
    return {first, max(kSpansAhead * span_units, read.end - read.first)};
  }

  BITKILN_INLINE const std::byte* at(ptrdiff_t unit, int channel, int bits) const {
    const int offset = channel * bits / 8;
    const std::byte* entry = first + unit * (kPanel * bits / 8) + offset;
    if (offset % kCacheLine == 0) prefetch(entry + units_ahead * (kPanel * bits / 8));
    return entry;
  }

  BITKILN_INLINE U32 nibbles(ptrdiff_t unit, int channel) const {
    constexpr int kHalf = kPanel / 2;
    const U32 pairs = load_bytes(at(unit, channel % kHalf * 2, 4));
    return channel < kHalf ? pairs & 15 : pairs >> 4;
  }
};

[[gnu::flatten]] inline void widen_scales(const SpanTables& tables, UnitRange units,
                                          float* scales) {
  const auto table = StoredTable::of(tables.scales, tables.units, units);
  const auto at = [=](ptrdiff_t unit, int channel, int size) {
    return table.at(unit, channel, 8 * size);
  };
  const F32 nan = splat(__builtin_nanf(""));
  const auto fill_with_factors = [&](auto integers) {
    const StoredTable stored{tables.block_factors, StoredTable::kSpansAhead};
    const ptrdiff_t span_units = ptrdiff_t{1} << tables.block_shift;
    for (ptrdiff_t first = units.first; first < units.end; first += span_units) {
      F32 factors[kPanel / kLanes];
      BITKILN_UNROLL
      for (int c = 0; c < kPanel; c += kLanes) {
        factors[c / kLanes] = from_half(load<I16>(stored.at(first >> tables.block_shift, c, 16)));
      }
      fill_table(
          {first, min(first + span_units, units.end)}, scales + (first - units.first) * kPanel,
          [&](ptrdiff_t u, int c) { return to_float(integers(u, c)) * factors[c / kLanes]; });
    }
  };
  switch (tables.kind) {
    case ScaleKind::kNone:
      return fill_table(units, scales, [](ptrdiff_t, int) { return splat(1.0F); });
    case ScaleKind::kF16:
      return fill_table(units, scales,
                        [=](ptrdiff_t u, int c) { return from_half(load<I16>(at(u, c, 2))); });
    case ScaleKind::kBF16:
      return fill_table(units, scales,
                        [=](ptrdiff_t u, int c) { return from_bfloat(load<I16>(at(u, c, 2))); });
    case ScaleKind::kF32:
      return fill_table(units, scales, [=](ptrdiff_t u, int c) { return load<F32>(at(u, c, 4)); });
    case ScaleKind::kE4M3:
      return fill_table(units, scales, [=](ptrdiff_t u, int c) {
        // Bit 14 repeats the sign. Only a NaN code carries into it, and so leaves it set.
        const I16 shifted = load_signed_bytes(at(u, c, 1)) << 7;
        return from_half(shifted ^ ((shifted + 0x80) & 0x4000)) *
               ByteFloatCodes<Element::kE4M3>::kFactor;
      });
    case ScaleKind::kE8M0:
      return fill_table(units, scales, [=](ptrdiff_t u, int c) {
        const U32 exponent = load_bytes(at(u, c, 1));
        return exponent == 255 ? nan : as<F32>(max(exponent << 23, splat(1U << 22)));
      });
    case ScaleKind::kSquared:
      return fill_table(units, scales, [=, factors = tables.unit_factors](ptrdiff_t u, int c) {
        const F32 root = to_float(table.nibbles(u, c) + 1);
        return from_half(to_half(root * root * factors[u]));
      });
    case ScaleKind::kBlockInt8:
      return fill_with_factors(
          [=](ptrdiff_t u, int c) { return as<I32>(load_bytes(at(u, c, 1)) << 24) >> 24; });
    case ScaleKind::kBlockUint4:
      return fill_with_factors([=](ptrdiff_t u, int c) { return table.nibbles(u, c); });
  }
}

[[gnu::flatten]] BITKILN_INLINE void widen_zero_points(const SpanTables& tables, UnitRange units,
                                                       float* offsets) {
  const auto table = StoredTable::of(tables.zero_points, tables.units, units);
  const auto fill = [&](auto widened) __attribute__((always_inline)) {
    if (tables.narrow_zero_points) {
      fill_table(units, offsets, [=](ptrdiff_t u, int c) { return widened(table.nibbles(u, c)); });
    } else {
      fill_table(units, offsets,
                 [=](ptrdiff_t u, int c) { return widened(load_bytes(table.at(u, c, 8))); });
    }
  };
  if (tables.repeats_zero_points) {
    const auto low_bytes = as<Bytes>((lane_numbers() & 3) * 4 * kEachByte);
    fill([=](U32 zero_points) { return as<F32>(shuffle(as<Bytes>(zero_points), low_bytes)); });
  } else {
    const U32 offset = splat(static_cast<uint32_t>(tables.offset));
    fill([=](U32 zero_points) { return to_float(zero_points + offset); });
  }
}

}  // namespace bitkiln::cpu::BITKILN_ISA
