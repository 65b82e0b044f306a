#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/tile.hpp"

// The sums of one row's products of bytes, in registers.
namespace bitkiln::cpu::BITKILN_ISA {

constexpr ptrdiff_t kLimbCells = kSpan / 4;

// Four products of bytes in each lane. Two of them must fit 16 bits.
BITKILN_INLINE I32 dot_quad(U32 operands, U32 cell) {
#if BITKILN_HAS_BYTE_DOT
  return dot_bytes(I32{}, operands, cell);
#else
  return add_pairs(dot_byte_pairs(operands, cell), 1);
#endif
}

// One unit's products of kVectors vectors of channels with a number that has one limb or two.
// Operands are unsigned, and at most kLargest.
template <int kLargest, int kDigits, int kVectors>
class RowSums {
 public:
#if BITKILN_HAS_BYTE_DOT
  static constexpr int kQuadsPerWidening = kLimbCells;
#else
  // Widening takes as long as multiplying, so it is shared by as many quads as 16 bits hold.
  static constexpr int kQuadsPerWidening = 1 << (31 - __builtin_clz(0x8000 / (2 * kLargest * 128)));
#endif

  BITKILN_INLINE RowSums(const float* zero_points, const UnitTerms* terms)
      : zero_points_(zero_points), terms_(terms) {}

  // `cells` has the row's quad for each limb. After kQuadsPerWidening quads, widen() is due.
  BITKILN_INLINE void add(int vector, U32 operands, const U32* cells) {
    BITKILN_UNROLL
    for (int digit = 0; digit < kDigits; ++digit) {
#if BITKILN_HAS_BYTE_DOT
      sums_[digit][vector] = dot_bytes(sums_[digit][vector], operands, cells[digit]);
#else
      PairSums next = dot_byte_pairs(operands, cells[digit]) + pairs_[digit][vector];
      obscure(next);  // or else the compiler makes all products first, and runs out of registers
      pairs_[digit][vector] = next;
#endif
    }
  }

  BITKILN_INLINE void widen() {
#if !BITKILN_HAS_BYTE_DOT
    BITKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      I32 sum = add_pairs(pairs_[0][v], 1);
      if constexpr (kDigits == 2) sum += add_pairs(pairs_[1][v], 256);
      sums_[0][v] += sum;
      pairs_[0][v] = PairSums{};
      pairs_[kDigits - 1][v] = PairSums{};
    }
#endif
  }

  // This rounds as add_unit() does, so a row of bytes has the same bits alone as among others.
  BITKILN_INLINE void add_to(float* totals, const float* scales) const {
    const UnitTerms own = *terms_;
    const U32 x_sum =
        integers(fma(splat(terms_[(kDigits - 1) * kSpanUnits].sum), splat(256.0F), splat(own.sum)));
    BITKILN_UNROLL
    for (int v = 0, c = 0; v < kVectors; ++v, c += kLanes) {
      const auto zero_points = load<F32>(zero_points_ + c);
      auto sum = as<U32>(sums_[0][v]);
      if constexpr (kSums == 2) sum += as<U32>(sums_[1][v]) << 8;
      // A weight of zero must add no error, and a float may not hold the sum for two limbs.
      if constexpr (kDigits == 2) sum -= x_sum * integers(zero_points);
      add_unit<kDigits == 1>(to_float(sum), own, load<F32>(scales + c), zero_points, totals + c);
    }
  }

 private:
  static constexpr int kSums = BITKILN_HAS_BYTE_DOT ? kDigits : 1;

  BITKILN_INLINE static U32 integers(F32 v) { return as<U32>(__builtin_convertvector(v, I32)); }

  const float* zero_points_;
  const UnitTerms* terms_;
#if !BITKILN_HAS_BYTE_DOT
  PairSums pairs_[kDigits][kVectors] = {};
#endif
  I32 sums_[kSums][kVectors] = {};
};

}  // namespace bitkiln::cpu::BITKILN_ISA
