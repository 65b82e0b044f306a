// The steps around the matrix, each over one run of floats.
#include "cpu/simd/codes/condensed.hpp"
#include "cpu/simd/kernels.hpp"
#include "cpu/simd/pieces.hpp"
#include "cpu/simd/tables.hpp"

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

BITKILN_INLINE bool split_unit(const float* values, int unit, float factor, float* limbs,
                               UnitTerms* terms) {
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
    terms[limb * kSpanUnits] = {sum_of_lanes(sums[limb]) * (1 / factor), step * factor};
  }
  return largest_magnitude(error) == 0;
}

bool split_units(const float* values, int count, int unit, float factor, float* limbs,
                 UnitTerms* terms) {
  bool exact = true;
  for (int i = 0, u = 0; i < count; i += unit, ++u) {
    exact &= split_unit(values + i, unit, factor, limbs + i, terms + u);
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

void widen_units(const SpanTables& tables, int first, int count, float* scales, float* offsets) {
  widen_scales(tables, {first, first + count}, scales);
  if (tables.zero_points != nullptr) widen_zero_points(tables, {first, first + count}, offsets);
}

void add_offsets(const OffsetProduct& shared) {
  const OffsetProduct product = shared;  // which the stores below cannot alias
  const int units = product.tables.units;
  alignas(64) float offsets[kSpanUnits * kPanel];
  widen_scales(product.tables, {0, units}, offsets);
  const F32 centre = splat(static_cast<float>(product.centre));
  for (int i = 0; product.centre != 0 && i < units * kPanel; i += kLanes) {
    store(offsets + i, fma(centre, load<F32>(product.scales + i), load<F32>(offsets + i)));
  }
  const UnitTerms* terms = product.terms;
  float* totals = product.sums;
  for (int row = 0; row < product.rows; ++row, totals += kPanel) {
    F32 sums[kPanel / kLanes];
    BITKILN_UNROLL
    for (int c = 0; c < kPanel; c += kLanes) sums[c / kLanes] = load<F32>(totals + c);
    for (ptrdiff_t unit = 0; unit < units; ++unit) {
      float x_sum = 0;
      for (ptrdiff_t part = 0; part < product.parts; ++part) {
        const UnitTerms own = terms[part * kSpanUnits + unit];
        x_sum += own.sum * own.scale;
      }
      BITKILN_UNROLL
      for (int c = 0; c < kPanel; c += kLanes) {
        F32& sum = sums[c / kLanes];
        sum = fma(load<F32>(offsets + unit * kPanel + c), splat(x_sum), sum);
      }
    }
    BITKILN_UNROLL
    for (int c = 0; c < kPanel; c += kLanes) store(totals + c, sums[c / kLanes]);
    terms += ptrdiff_t{product.parts} * kSpanUnits;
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
    .widen_units = widen_units,
    .add_offsets = add_offsets,
    .widen_codes = convert_span<U32, false>,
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
