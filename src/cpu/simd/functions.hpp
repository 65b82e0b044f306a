#pragma once

#include "cpu/simd/vector.hpp"

// Elementary functions of each lane. All keep a NaN.
namespace bitkiln::cpu::BITKILN_ISA {

// Within 3e-7 of its value between -80 and 80. Below that it is zero, which keeps slow subnormal
// numbers out of the products that follow, and above that it is infinite.
BITKILN_INLINE F32 exp(F32 x) {
  constexpr float kLimit = 80;
  constexpr float kLog2E = 1.44269504F;
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  // Floats of this size have no fraction, so the sum's low bits are the biased exponent of 2^n.
  constexpr float kRounder = 0x1.8p23F + 127;
  const F32 bounded = min(splat(kLimit), max(splat(-kLimit), x));
  const F32 shifted = fma(bounded, splat(kLog2E), splat(kRounder));
  const F32 n = shifted - kRounder;
  const F32 rest = fnma(n, splat(kLn2Low), fnma(n, splat(kLn2High), bounded));
  constexpr float kTaylorSeries[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  F32 series = splat(1.0F / 720);
  BITKILN_UNROLL
  for (const float term : kTaylorSeries) series = fma(series, rest, splat(term));
  const F32 result = series * as<F32>(as<U32>(shifted) << 23);
  return x < -kLimit ? F32{} : (x > kLimit ? splat(__builtin_inff()) : result);
}

BITKILN_INLINE F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }

BITKILN_INLINE F32 tanh(F32 x) {
  // Near zero the difference below would lose most of its digits.
  const F32 square = x * x;
  const F32 series = x * fma(square, fma(square, splat(2.0F / 15), splat(-1.0F / 3)), splat(1.0F));
  return square < 0.01F ? series : 1 - 2 / (exp(x + x) + 1);
}

// The standard normal distribution function, within 2e-7: Abramowitz and Stegun's formula 7.1.26.
BITKILN_INLINE F32 normal_cdf(F32 x) {
  const F32 z = as<F32>(magnitude_bits(x)) * 0.70710678F;
  const F32 t = 1 / fma(z, splat(0.3275911F), splat(1.0F));
  constexpr float kTerms[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  F32 series = splat(1.061405429F);
  BITKILN_UNROLL
  for (const float term : kTerms) series = fma(series, t, splat(term));
  const F32 tail = 0.5F * series * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
