// The steps around the matrix, each over one run of floats.
#include "cpu/kernels.hpp"
#include "cpu/simd/codes.hpp"
#include "cpu/simd/pieces.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

BITKILN_INLINE void write_as(DType dtype, const Piece& piece, void* array, F32 v) {
  if (dtype == DType::kF32) return piece.write(array, v);
  piece.write(array, dtype == DType::kF16 ? to_half(v) : to_bfloat(v));
}

void load_row(DType dtype, const void* source, int64_t count, float* values) {
  for_pieces(count, [=](const Piece& piece) {
    if (dtype == DType::kF32) return piece.write(values, piece.read<F32>(source));
    const auto bits = piece.read<I16>(source);
    piece.write(values, dtype == DType::kF16 ? from_half(bits) : from_bfloat(bits));
  });
}

void store_row(const float* values, int64_t count, DType dtype, void* destination) {
  for_pieces(count, [=](const Piece& piece) {
    write_as(dtype, piece, destination, piece.read<F32>(values));
  });
}

void finish_row(const float* values, int64_t count, const Finish& finish, DType dtype,
                void* destination) {
  for_pieces(count, [=](const Piece& piece) {
    F32 v = piece.read<F32>(values);
    if (finish.channel_factors != nullptr) v *= piece.read<F32>(finish.channel_factors);
    v *= finish.row_factor;
    if (finish.bias != nullptr) v += piece.read<F32>(finish.bias);
    write_as(dtype, piece, destination, v);
  });
}

float peak(const float* values, int64_t count) {
  I32 largest{};
  for_pieces(count, [&](const Piece& piece) {
    largest = max(largest, magnitude_bits(piece.read<F32>(values)));
  });
  return largest_magnitude(largest);
}

void scale(float* values, int64_t count, float factor) {
  for_pieces(count,
             [=](const Piece& piece) { piece.write(values, piece.read<F32>(values) * factor); });
}

void multiply(float* values, int64_t count, const float* factors) {
  for_pieces(count, [=](const Piece& piece) {
    piece.write(values, piece.read<F32>(values) * piece.read<F32>(factors));
  });
}

void add(float* values, int64_t count, const float* addends) {
  for_pieces(count, [=](const Piece& piece) {
    piece.write(values, piece.read<F32>(values) + piece.read<F32>(addends));
  });
}

void gather_row(const float* source, const int32_t* indices, int64_t count, float* values) {
  for_pieces(count, [=](const Piece& piece) {
    piece.write(values, gather(source, piece.read<I32>(indices)));
  });
}

void round_to_int8(float* values, int64_t count, float step) {
  for_pieces(count, [=](const Piece& piece) {
    piece.write(values, nearest_int8(piece.read<F32>(values) / step));
  });
}

// At least enough to keep a step that is made from it, and the step's inverse, normal.
BITKILN_INLINE float unit_peak(const float* values, int unit) {
  I32 largest{};
  for (int i = 0; i < unit; i += kLanes) {
    largest = max(largest, magnitude_bits(load<F32>(values + i)));
  }
  return max(0x1p-100F, largest_magnitude(largest));
}

// Returns the step, which is infinite or NaN if any value is.
BITKILN_INLINE float round_unit(float* values, int unit) {
  const float peak = unit_peak(values, unit);
  const float inverse = 127 / peak;
  for (int i = 0; i < unit; i += kLanes) {
    store(values + i, nearest_int8(load<F32>(values + i) * inverse));
  }
  return peak * (1.0F / 127);
}

void measure_units(float* values, int count, int unit, bool round, float factor, UnitTerms* terms) {
  const float inverse = 1 / factor;
  for (const float* end = values + count; values < end; values += unit, ++terms) {
    const float step = round ? round_unit(values, unit) : 1;
    F32 sums{};
    for (int i = 0; i < unit; i += kLanes) sums += load<F32>(values + i);
    *terms = {sum_of_lanes(sums) * inverse, step * factor};
  }
}

BITKILN_INLINE bool split_unit(const float* values, int unit, float* limbs, UnitTerms* terms) {
  // Limbs from -128 to 127 reach 0x7F7F7F, a little short of 2^23, hence the margin.
  const uint32_t exponent = as<uint32_t>(unit_peak(values, unit) * 1.01F) & 0x7F800000;
  float step = as<float>(exponent) * 0x1p-22F;
  const float inverse = 1 / step;
  I32 error{};
  F32 sums[kLimbs] = {};
  for (int i = 0; i < unit; i += kLanes) {
    const auto value = load<F32>(values + i);
    I32 rest = __builtin_convertvector(max(value * inverse, splat(-0x1p23F)), I32);
    error = max(error, magnitude_bits(fnma(to_float(rest), splat(step), value)));
    BITKILN_UNROLL
    for (int limb = 0; limb < kLimbs; ++limb) {
      const F32 digit = to_float(as<I32>(as<U32>(rest) << 24) >> 24);
      rest = (rest + 128) >> 8;
      store(limbs + limb * kSpan + i, digit);
      sums[limb] += digit;
    }
  }
  BITKILN_UNROLL
  for (int limb = 0; limb < kLimbs; ++limb, step *= 256) {
    terms[limb * kSpanUnits] = {sum_of_lanes(sums[limb]), step};
  }
  return largest_magnitude(error) == 0;
}

bool split_units(const float* values, int count, int unit, float* limbs, UnitTerms* terms) {
  bool exact = true;
  for (int i = 0, u = 0; i < count; i += unit, ++u) {
    exact &= split_unit(values + i, unit, limbs + i, terms + u);
  }
  for (int i = 0; !exact && i < kLimbs * kSpanUnits; ++i) terms[i] = {};
  return exact;
}

void peel(float* values, int count, float* heads) {
  for (int i = 0; i < count; i += kLanes) {
    const auto value = load<F32>(values + i);
    const auto head = as<F32>(as<U32>(value) & 0xFFFF0000);
    store(heads + i, head);
    store<F32>(values + i, value == head ? F32{} : value - head);  // infinity leaves no NaN
  }
}

// Fills table[units][kPanel] with entries(unit, channel).
template <class Entries>
[[gnu::flatten]] inline void fill_table(int units, float* table, Entries entries) {
  for (ptrdiff_t unit = 0; unit < units; ++unit, table += kPanel) {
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

void widen_scales(const SpanTables& tables, float* scales) {
  const StoredTable table{tables.scales, tables.units};
  const auto at = [=](ptrdiff_t unit, int channel, int size) {
    return table.at(unit, channel, 8 * size);
  };
  const int units = tables.units;
  const F32 nan = splat(__builtin_nanf(""));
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
  }
}

void widen_tables(const SpanTables& tables, float* scales, float* offsets) {
  widen_scales(tables, scales);
  if (tables.zero_points == nullptr) return;
  const StoredTable table{tables.zero_points, tables.units};
  const auto fill = [&](auto widened) {
    if (tables.narrow_zero_points) {
      fill_table(tables.units, offsets,
                 [=](ptrdiff_t u, int c) { return widened(table.nibbles(u, c)); });
    } else {
      fill_table(tables.units, offsets,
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

void read(const std::byte* memory, int64_t bytes, int streams, int ahead, bool into_l2) {
  constexpr int kStep = 4 * kCacheLine;
  const int64_t part = bytes / streams;
  for (int64_t offset = 0; offset < part; offset += kStep) {
    for (const std::byte* next = memory + offset; next < memory + bytes; next += part) {
      if (ahead != 0) prefetch_lines<kStep>(next + ahead, into_l2);
      BITKILN_UNROLL
      for (int i = 0; i < kStep; i += kCacheLine) {
        auto v = load<U32>(next + i);
        obscure(v);
      }
    }
  }
}

}  // namespace

extern const RowKernels kRowKernels{
    .widen_tables = widen_tables,
    .load = load_row,
    .store = store_row,
    .peak = peak,
    .scale = scale,
    .multiply = multiply,
    .add = add,
    .gather = gather_row,
    .round_to_int8 = round_to_int8,
    .measure_units = measure_units,
    .split_units = split_units,
    .peel = peel,
    .finish = finish_row,
    .read = read,
};

}  // namespace bitkiln::cpu::BITKILN_ISA
