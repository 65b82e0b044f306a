#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/tile.hpp"

namespace bitkiln::cpu::BITKILN_ISA {

// The sums of one unit's products of bytes, for kParts consecutive rows of cells and kVectors
// vectors of channels. Codes::quad() gives unsigned operands of at most kLargest.
template <class Codes, int kLargest, int kParts, int kVectors>
struct UnitSums {
  static constexpr ptrdiff_t kPartCells = kSpan / 4;

  I32 sums[kParts][kVectors];

  template <int kSlots, bool kStarts, int kFirstPart>
  BITKILN_INLINE void add_parts(const std::byte* codes, const uint32_t* x) {
#if !BITKILN_HAS_BYTE_DOT
    // Widening takes as long as multiplying, so it is shared by as many quads as 16 bits hold.
    constexpr int kQuadsPerSum = min(kSlots / 4, kLargest < 16 ? 8 : 4);
    static_assert(kQuadsPerSum * 2 * kLargest * 128 <= 0x8000);
    PairSums pairs[kParts][kVectors];
#endif
    BITKILN_UNROLL
    for (int quad = 0; quad < kSlots / 4; ++quad) {
      U32 cells[kParts];
      BITKILN_UNROLL
      for (int part = kFirstPart; part < kParts; ++part)
        cells[part] = splat(x[part * kPartCells + quad]);
      BITKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const U32 operands = Codes::quad(codes, v * kLanes, 4 * quad);
        BITKILN_UNROLL
        for (int part = kFirstPart; part < kParts; ++part) {
          I32& sum = sums[part][v];
#if BITKILN_HAS_BYTE_DOT
          sum = dot_bytes(kStarts && quad == 0 ? I32{} : sum, operands, cells[part]);
#else
          PairSums next = dot_byte_pairs(operands, cells[part]);
          if (quad % kQuadsPerSum != 0) next += pairs[part][v];
          obscure(
              next);  // or else the compiler makes all products first, and runs out of registers
          pairs[part][v] = next;
          if ((quad + 1) % kQuadsPerSum != 0) continue;
          sum = (kStarts && quad < kQuadsPerSum ? I32{} : sum) + add_pairs(next, 1);
#endif
        }
      }
    }
  }

  // Two limbs often hold all of these entries, and leave the lowest limb with only zeros. Returns
  // whether they did.
  template <int kSlots, bool kStarts>
  BITKILN_INLINE bool add(const std::byte* codes, const uint32_t* x) {
    if constexpr (kParts > 1) {
      uint64_t lowest = 0;
      BITKILN_UNROLL
      for (int cell = 0; cell < kSlots / 4; cell += 2) lowest |= load<uint64_t>(x + cell);
      if (lowest == 0) {
        BITKILN_UNROLL
        for (int v = 0; v < (kStarts ? kVectors : 0); ++v) sums[0][v] = I32{};
        // Loads that the two branches shared would be made before either, and spilled.
        add_parts<kSlots, kStarts, 1>(unrelated(codes, 0), unrelated(x, 0));
        return true;
      }
    }
    add_parts<kSlots, kStarts, 0>(codes, x);
    return false;
  }

  // With one part, this rounds as add_unit() does, so a row has the same bits alone as among
  // others.
  template <int kFirstPart>
  BITKILN_INLINE void add_to(float* totals, const UnitTerms* terms, const float* scales,
                             const float* offsets) const {
    UnitTerms own[kParts];
    BITKILN_UNROLL
    for (int part = kFirstPart; part < kParts; ++part)
      own[part] = terms[ptrdiff_t{part} * kSpanUnits];
    BITKILN_UNROLL
    for (int v = 0, c = 0; v < kVectors; ++v, c += kLanes) {
      F32 sum{};
      BITKILN_UNROLL
      for (int part = kFirstPart; part < kParts; ++part) {
        const F32 centred =
            fnma(load<F32>(offsets + c), splat(own[part].sum), to_float(sums[part][v]));
        sum = part == kFirstPart ? centred * own[part].scale
                                 : fma(centred, splat(own[part].scale), sum);
      }
      store(totals + c, fma(sum, load<F32>(scales + c), load<F32>(totals + c)));
    }
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
