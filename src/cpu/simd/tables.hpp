#pragma once

#include "cpu/simd/codes.hpp"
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
  int units;

  BITKILN_INLINE const std::byte* at(ptrdiff_t unit, int channel, int bits) const {
    const int offset = channel * bits / 8;
    const std::byte* entry = first + unit * (kPanel * bits / 8) + offset;
    if (offset % kCacheLine == 0) prefetch(entry + kSpansAhead * units * (kPanel * bits / 8));
    return entry;
  }

  BITKILN_INLINE U32 nibbles(ptrdiff_t unit, int channel) const {
    constexpr int kHalf = kPanel / 2;
    const U32 pairs = load_bytes(at(unit, channel % kHalf * 2, 4));
    return channel < kHalf ? pairs & 15 : pairs >> 4;
  }
};

BITKILN_INLINE void widen_scales(const SpanTables& tables, UnitRange units, float* scales) {
  const StoredTable table{tables.scales, tables.units};
  const auto at = [=](ptrdiff_t unit, int channel, int size) {
    return table.at(unit, channel, 8 * size);
  };
  const F32 nan = splat(__builtin_nanf(""));
  const auto block_factors = [=, shift = tables.block_shift,
                              factors = StoredTable{tables.block_factors, 1}](ptrdiff_t u, int c) {
    return from_half(load<I16>(factors.at(u >> shift, c, 16)));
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
        using Codes = ByteFloatCodes<Element::kE4M3>;
        constexpr int32_t kNanBits = 0x43F00000;  // the decoder makes 480 of it
        const F32 value = Codes::from_shifted(load_signed_bytes(at(u, c, 1)) << 7) * Codes::kFactor;
        return magnitude_bits(value) == kNanBits ? nan : value;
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
      return fill_table(units, scales, [=](ptrdiff_t u, int c) {
        return to_float(as<I32>(load_bytes(at(u, c, 1)) << 24) >> 24) * block_factors(u, c);
      });
    case ScaleKind::kBlockUint4:
      return fill_table(units, scales, [=](ptrdiff_t u, int c) {
        return to_float(table.nibbles(u, c)) * block_factors(u, c);
      });
  }
}

// RowKernels::widen_tables, for these units. They may lie beyond the span.
[[gnu::flatten]] BITKILN_INLINE void widen_units(const SpanTables& tables, UnitRange units,
                                                 float* scales, float* offsets) {
  widen_scales(tables, units, scales);
  if (tables.zero_points == nullptr) return;
  const StoredTable table{tables.zero_points, tables.units};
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
