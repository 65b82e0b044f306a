#pragma once

#include "cpu/simd/codes.hpp"
#include "cpu/simd/tile.hpp"

// Many rows of bytes times codes of up to four bits, for AVX2 without VNNI. Sums stay in 16 bits
// for 32 slots, which leaves registers for a tile two vectors wide, and so halves the broadcasts of
// x. On Zen 3 that is a third faster than multiply_buffered() in groups of 32.
namespace bitkiln::cpu::BITKILN_ISA {

// An arithmetic, as far as decode() needs one.
struct NarrowCells {
  static constexpr int kDepth = 4;
  static constexpr int kTileVectors = 2;
  static constexpr int kTileRows = 4;
  static constexpr ptrdiff_t kRowCells = kSpan / kDepth;

  template <class Codes>
  BITKILN_INLINE static U32 cell(const std::byte* codes, int channel, int slot) {
    return Codes::quad(codes, channel, slot);
  }
};

// Adds the products of kRows rows with kStep slots of decoded cells. Widening takes as long as
// multiplying, so it comes once, at the end.
template <int kRows, int kStep, bool kStarts>
BITKILN_INLINE void add_narrow_step(const U32 (*decoded)[NarrowCells::kTileVectors],
                                    const uint32_t* x,
                                    I32 (&sums)[kRows][NarrowCells::kTileVectors]) {
  static_assert(kStep / 2 * 15 * 128 <= 0x8000);
  PairSums pairs[kRows][NarrowCells::kTileVectors];
  BITKILN_UNROLL
  for (int quad = 0; quad < kStep / 4; ++quad) {
    U32 cells[kRows];
    BITKILN_UNROLL
    for (int r = 0; r < kRows; ++r) cells[r] = splat(x[r * NarrowCells::kRowCells + quad]);
    BITKILN_UNROLL
    for (int v = 0; v < NarrowCells::kTileVectors; ++v) {
      const auto operands = load<U32>(&decoded[quad][v]);
      BITKILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        PairSums next = dot_byte_pairs(operands, cells[r]);
        if (quad != 0) next += pairs[r][v];
        obscure(next);  // or else the compiler makes all products first, and runs out of registers
        pairs[r][v] = next;
        if (quad + 1 == kStep / 4) sums[r][v] = (kStarts ? I32{} : sums[r][v]) + add_pairs(next, 1);
      }
    }
  }
}

// Multiplies the rows from `first` to `end`, which make whole tiles. A unit is one step of kStep
// slots, or several if kLongUnits.
template <int kRows, int kStep, bool kLongUnits>
[[gnu::noinline]] void multiply_narrow_tiles(const SpanProduct& shared,
                                             const Decoded<NarrowCells>& decoded, int channel,
                                             ptrdiff_t first, ptrdiff_t end) {
  static constexpr float kZeros[kSpanUnits * kPanel] = {};
  const SpanProduct product = shared;  // which the stores below cannot alias
  const int unit = kLongUnits ? product.unit : kStep;
  const float* scales = product.scales + channel;
  const float* offsets = (product.offsets != nullptr ? product.offsets : kZeros) + channel;
  for (ptrdiff_t row = first; row < end; row += kRows) {
    const uint32_t* x = product.x + row * NarrowCells::kRowCells;
    const UnitTerms* terms = product.terms + row * kSpanUnits;
    float* totals = product.sums + row * kPanel + channel;
    const auto* cells = decoded;
    for (int slot = 0, entry = 0; slot < product.slots; slot += unit, entry += kPanel, ++terms) {
      I32 sums[kRows][NarrowCells::kTileVectors];
      const auto add_step = [&]<bool kStarts>() __attribute__((always_inline)) {
        add_narrow_step<kRows, kStep, kStarts>(cells, x, sums);
        cells += kStep / NarrowCells::kDepth;
        x += kStep / NarrowCells::kDepth;
      };
      add_step.template operator()<true>();
      for (int done = kStep; done < unit; done += kStep) add_step.template operator()<false>();
      BITKILN_UNROLL
      for (ptrdiff_t r = 0; r < kRows; ++r) {
        const UnitTerms own = terms[r * kSpanUnits];
        BITKILN_UNROLL
        for (int v = 0, c = 0; v < NarrowCells::kTileVectors; ++v, c += kLanes) {
          add_unit<true>(to_float(sums[r][v]), own, load<F32>(scales + entry + c),
                         load<F32>(offsets + entry + c), totals + r * kPanel + c);
        }
      }
    }
  }
}

// Whole tiles, and then one lower tile of the rows that are left.
template <int kRows = NarrowCells::kTileRows>
BITKILN_INLINE void multiply_narrow_rows(const SpanProduct& product,
                                         const Decoded<NarrowCells>& decoded, int channel,
                                         int first) {
  const int end = first + (product.rows - first) / kRows * kRows;
  const auto multiply = product.unit > 32    ? multiply_narrow_tiles<kRows, 32, true>
                        : product.unit == 32 ? multiply_narrow_tiles<kRows, 32, false>
                                             : multiply_narrow_tiles<kRows, 16, false>;
  if (end > first) multiply(product, decoded, channel, first, end);
  if constexpr (kRows > 1) multiply_narrow_rows<kRows - 1>(product, decoded, channel, end);
}

template <class Codes>
void multiply_narrow(const SpanProduct& product) {
  constexpr int kWidth = NarrowCells::kTileVectors * kLanes;
  const std::byte* next_span = product.codes + ptrdiff_t{product.slots} * Codes::kBits * kPanel / 8;
  constexpr int kTileBytes = kSpan * Codes::kBits * kWidth / 8;
  Decoded<NarrowCells> decoded;
  for (int channel = 0; channel < kPanel; channel += kWidth, next_span += kTileBytes) {
    prefetch_lines<kTileBytes>(next_span, true);
    decode<NarrowCells, Codes>(product, channel, decoded);
    multiply_narrow_rows(product, decoded, channel, 0);
  }
}

}  // namespace bitkiln::cpu::BITKILN_ISA
