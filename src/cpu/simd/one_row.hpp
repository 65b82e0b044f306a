#pragma once

#include "cpu/simd/row_sums.hpp"

// One row of bytes, or of limbs, times a panel. This is nearly all that decoding a token does.
// Codes::quad() gives unsigned operands of at most kLargest.
namespace bitkiln::cpu::BITKILN_ISA {

using RowKernel = decltype(SpanKernel::multiply_row);

// The units whose tables are widened together, which make whole spans.
constexpr int kBlockUnits = 2 * kSpanUnits;

struct RowBlock {
  alignas(64) float scales[kBlockUnits * kPanel];
  alignas(64) float zero_points[kBlockUnits * kPanel];
  size_t zero_point_mask;  // if all units have the same, only the first's are filled in
  unsigned first_slot;
  unsigned end_slot;

  BITKILN_INLINE const float* zero_points_at(size_t entry) const {
    return zero_points + (entry & zero_point_mask);
  }
};

// Adds the products of all codes with a row of bytes, with the two upper limbs, or with all three.
// A unit is one *step* of kStep slots, or any number if kLongUnits.
template <class Codes, int kLargest, int kRows, int kStep, bool kLongUnits>
[[gnu::noinline]] void add_every_quad(const RowProduct& product, const RowBlock& block) {
  constexpr int kVectors = kRegisters == 16 && kRows == kLimbs ? 2 : 4;
  constexpr size_t kStepBytes = kStep * kPanel * Codes::kBits / 8;
  constexpr int kTileBytes = kStepBytes / (kPanel / kLanes) * kVectors;
  constexpr size_t kParts = kRows == 1 ? 1 : kLimbs;
  constexpr ptrdiff_t kUpper = kRows == 1 ? 0 : 1;  // the first part that is not the lowest limb
  using Sums = RowSums<kLargest, min(kRows, 2), kVectors>;
  constexpr int kShared = min(kStep / 4, Sums::kQuadsPerWidening);
  constexpr bool kWidensOnce = Sums::kQuadsPerWidening >= kLimbCells;
  const size_t unit = kLongUnits ? product.unit : kStep;
  const bool into_l2 = product.streams_into_l2;
  const size_t first_byte = block.first_slot / kStep * kStepBytes;
  const std::byte* codes = product.codes + first_byte;
  const std::byte* ahead =
      product.packed_codes + first_byte + (into_l2 ? kPrefetchDistance : kPrefetchDistance / 2);
  const uint32_t* x = product.x + block.first_slot / 4 * kParts;
  const UnitTerms* terms = product.terms + block.first_slot / kSpan * kParts * kSpanUnits;
  const float* scales = block.scales;
  float* const totals = product.sums;
  for (size_t slot = block.first_slot, channel = 0; slot < block.end_slot;) {
    const float* zero_points = block.zero_points_at(scales - block.scales);
    Sums upper(zero_points, terms + kUpper * kSpanUnits);
    RowSums<kLargest, 1, kVectors> lowest(zero_points, terms);
    // Each tile broadcasts the row anew, since there are no registers to keep it in.
    const uint32_t* own = x;
    const std::byte* step = codes + channel * Codes::kChannelBytes;
    size_t left = unit / kStep;
    do {
      prefetch_lines<kTileBytes>(ahead, into_l2);
      BITKILN_UNROLL
      for (int quad = 0; quad < kStep / 4; ++quad) {
        const U32 cells[kLimbs] = {splat(own[quad]), splat(own[kUpper * kLimbCells + quad]),
                                   splat(own[2 * kUpper * kLimbCells + quad])};
        BITKILN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const U32 operands = Codes::quad(step, v * kLanes, 4 * quad);
          upper.add(v, operands, cells + kUpper);
          if constexpr (kRows == kLimbs) lowest.add(v, operands, cells);
        }
        if (kWidensOnce || (quad + 1) % kShared != 0) continue;
        upper.widen();
        if constexpr (kRows == kLimbs) lowest.widen();
      }
      ahead = unrelated(ahead + kTileBytes, 0);
      step += kStepBytes;
      own += kStep / 4;
    } while (--left > 0);
    if constexpr (kWidensOnce) upper.widen();
    if constexpr (kWidensOnce && kRows == kLimbs) lowest.widen();
    if constexpr (kRows == kLimbs) lowest.add_to(totals + channel, scales);
    upper.add_to(totals + channel, scales);
    scales += ptrdiff_t{kVectors} * kLanes;
    channel = (channel + size_t{kVectors} * kLanes) % kPanel;
    if (channel != 0) continue;
    codes += unit / kStep * kStepBytes;
    x += unit / 4;
    ++terms;
    if ((slot += unit) % kSpan != 0) continue;
    x += (kParts - 1) * kLimbCells;
    terms = product.terms + slot / kSpan * kParts * kSpanUnits;
  }
}

// Adds the lowest limb's products with a list of fine quads, and returns the first past the block.
template <class Codes>
[[gnu::noinline]] const FineQuad* add_fine_quads(const RowProduct& product, const RowBlock& block,
                                                 const FineQuad* fine) {
  constexpr int kVectors = kPanel / kLanes;
  const int shift = __builtin_ctz(product.unit);
  const unsigned first_slot = product.first_slot + block.first_slot;
  const unsigned slots = block.end_slot - block.first_slot;
  const std::byte* codes = product.codes + size_t{block.first_slot} * Codes::kBits * kPanel / 8;
  F32 totals[kVectors];
  BITKILN_UNROLL
  for (ptrdiff_t v = 0; v < kVectors; ++v) totals[v] = load<F32>(product.sums + v * kLanes);
  for (unsigned slot = 0; (slot = fine->slot - first_slot) < slots; ++fine) {
    const size_t entry = size_t{slot >> shift} * kPanel;
    const U32 cell = splat(fine->cell);
    BITKILN_UNROLL
    for (int v = 0, c = 0; v < kVectors; ++v, c += kLanes) {
      const I32 products = dot_quad(Codes::quad(codes, c, {slot / 4, 0}), cell);
      const F32 centred = fnma(load<F32>(block.zero_points_at(entry) + c), splat(fine->terms.sum),
                               to_float(products));
      totals[v] = fma(centred * fine->terms.scale, load<F32>(block.scales + entry + c), totals[v]);
    }
  }
  BITKILN_UNROLL
  for (ptrdiff_t v = 0; v < kVectors; ++v) store(product.sums + v * kLanes, totals[v]);
  return fine;
}

template <class Codes, int kLargest, int kStep, bool kLongUnits>
void multiply_row(const RowProduct& product) {
  const int shift = __builtin_ctz(product.unit);
  RowBlock block;
  block.zero_point_mask = product.tables.zero_points != nullptr ? SIZE_MAX : 0;
  if (product.tables.zero_points == nullptr) {
    const F32 zero_point = splat(static_cast<float>(product.tables.offset));
    for (int i = 0; i < kPanel; i += kLanes) store(block.zero_points + i, zero_point);
  }
  const FineQuad* fine = product.fine_quads;
  for (int slot = 0; slot < product.slots; slot = static_cast<int>(block.end_slot)) {
    const int slots = min(kBlockUnits << shift, product.slots - slot);
    block.first_slot = slot;
    block.end_slot = slot + slots;
    product.widen_units(product.tables, slot >> shift, slots >> shift, block.scales,
                        block.zero_points);
    if (product.parts == 1) {
      add_every_quad<Codes, kLargest, 1, kStep, kLongUnits>(product, block);
    } else if (fine == nullptr) {
      add_every_quad<Codes, kLargest, kLimbs, kStep, kLongUnits>(product, block);
    } else {
      add_every_quad<Codes, kLargest, 2, kStep, kLongUnits>(product, block);
      fine = add_fine_quads<Codes>(product, block, fine);
    }
  }
}

// Null if a unit ends within the period of these codes.
template <class Codes, int kLargest>
RowKernel row_kernel(int unit) {
  // Groups of 32 gain a tenth from a kernel without the inner loop. Wider codes seldom have them.
  if constexpr (Codes::kBits <= 5) {
    if (unit == 32) return multiply_row<Codes, kLargest, 32, false>;
  }
  if (unit >= 32) return multiply_row<Codes, kLargest, 32, true>;
  if constexpr (Codes::kPeriod == 16) return multiply_row<Codes, kLargest, 16, false>;
  return nullptr;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
