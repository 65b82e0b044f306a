#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/tables.hpp"
#include "cpu/simd/tile.hpp"
#include "cpu/simd/unit_sums.hpp"

// One row of bytes, or of three limbs, times a panel. This is nearly all that decoding a token
// does, so it is one loop with no calls.
namespace bitkiln::cpu::BITKILN_ISA {

using RowKernel = decltype(SpanKernel::multiply_row);

// A unit is one *step* of kStep slots, or several if kLongUnits.
template <class Codes, int kLargest, int kParts, int kStep, bool kLongUnits>
void multiply_row_parts(const RowProduct& shared) {
  constexpr int kVectors = kRegisters == 16 && kParts > 1 ? 2 : 4;
  constexpr int kStepBytes = kStep * kPanel * Codes::kBits / 8;
  constexpr int kTileBytes = kStepBytes / (kPanel / kLanes) * kVectors;
  using Sums = UnitSums<Codes, kLargest, kParts, kVectors>;
  const RowProduct product = shared;  // which the stores below cannot alias
  const int unit = kLongUnits ? product.unit : kStep;
  alignas(64) float scales[kPanel] = {};
  alignas(64) float offsets[kPanel];
  fill_table({0, 1}, offsets,
             [=](ptrdiff_t, int) { return splat(static_cast<float>(product.tables.offset)); });
  const std::byte* codes = product.codes;
  const std::byte* ahead = codes + kPrefetchDistance / (product.streams_into_l2 ? 1 : 2);
  for (int slot = 0, index = 0; slot < product.slots; slot += unit, ++index) {
    widen_units(product.tables, {index, index + 1}, scales, offsets);
    const ptrdiff_t span = static_cast<unsigned>(slot) / kSpan;
    const unsigned within = static_cast<unsigned>(slot) % kSpan;
    const uint32_t* x = product.x + span * kParts * Sums::kPartCells + within / 4;
    const UnitTerms* terms =
        product.terms + span * kParts * kSpanUnits + (within >> __builtin_ctz(unit));
    _Pragma("GCC unroll 1") for (int channel = 0; channel < kPanel; channel += kVectors * kLanes) {
      // Each tile broadcasts the row anew, since there are no registers to keep it in.
      const uint32_t* cells = unrelated(x, channel);
      const std::byte* step = codes + ptrdiff_t{channel} * Codes::kChannelBytes;
      const auto prefetch_tile = [&]() __attribute__((always_inline)) {
        prefetch_lines<kTileBytes>(ahead, product.streams_into_l2);
        ahead += kTileBytes;
      };
      Sums sums;
      prefetch_tile();
      const bool skipped_lowest = sums.template add<kStep, true>(step, cells);
      for (int done = kStep; done < unit; done += kStep) {
        prefetch_tile();
        sums.template add<kStep, false>(step += kStepBytes, cells += kStep / 4);
      }
      float* totals = product.sums + channel;
      const UnitTerms* own = unrelated(terms, channel);
      if (skipped_lowest && !kLongUnits) {
        sums.template add_to<1>(totals, own, scales + channel, offsets + channel);
      } else {
        sums.template add_to<0>(totals, own, scales + channel, offsets + channel);
      }
    }
    codes += ptrdiff_t{unit / kStep} * kStepBytes;
  }
}

template <class Codes, int kLargest, int kStep, bool kLongUnits>
void multiply_row(const RowProduct& product) {
  if (product.parts == 1) return multiply_row_parts<Codes, kLargest, 1, kStep, kLongUnits>(product);
  multiply_row_parts<Codes, kLargest, kLimbs, kStep, kLongUnits>(product);
}

// Null if a unit ends within the period of these codes.
template <class Codes, int kLargest>
RowKernel row_kernel(int unit) {
  if (unit > 32) return multiply_row<Codes, kLargest, 32, true>;
  if (unit == 32) return multiply_row<Codes, kLargest, 32, false>;
  if constexpr (Codes::kPeriod == 16) return multiply_row<Codes, kLargest, 16, false>;
  return nullptr;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
