#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/dtype.hpp"
#include "cuda/kernels/linear/config.hpp"

#define BITKILN_INLINE inline
#define BITKILN_UNROLL

// The instructions of cuda/kernels/pairs.cuh, for running the decoder on the host.
namespace bitkiln::cuda {

inline float float_from_bits(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 bits_of_float(float value) { return std::bit_cast<u32>(value); }

template <Real kType>
float float_of_half(u32 pair, int half) {
  const auto bits = static_cast<uint16_t>(pair >> 16 * half);
  return kType == Real::kF16 ? half_to_float(bits) : bfloat_to_float(bits);
}

template <Real kType>
u32 pair_of(float low, float high) {
  const auto round = kType == Real::kF16 ? float_to_half : float_to_bfloat;
  return round(low) | u32{round(high)} << 16;
}

template <Real kType>
u32 pair_fma(u32 a, u32 b, u32 c) {
  const auto half = [&](int i) {
    const double exact = double{float_of_half<kType>(a, i)} * float_of_half<kType>(b, i) +
                         float_of_half<kType>(c, i);
    // An odd last bit marks an inexact float, so that rounding it again is as good as rounding
    // once.
    const auto near = static_cast<float>(exact);
    if (near == exact || !std::isfinite(near) || std::bit_cast<u32>(near) % 2 != 0) return near;
    return std::nextafter(near, exact > near ? INFINITY : -INFINITY);
  };
  return pair_of<kType>(half(0), half(1));
}

inline u32 half_pair_clamp(u32 pair, u32 least, u32 most) {
  constexpr auto kValue = float_of_half<Real::kF16>;
  return pair_of<Real::kF16>(std::clamp(kValue(pair, 0), kValue(least, 0), kValue(most, 0)),
                             std::clamp(kValue(pair, 1), kValue(least, 1), kValue(most, 1)));
}

inline u32 count_ones(u32 bits) { return std::popcount(bits); }

inline u32 repeat_half(u32 pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001U; }

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= static_cast<u32>((u64{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF)
              << 8 * i;
  }
  return picked;
}

inline u32 look_up_bytes(u32 low, u32 high, u32 selector) {
  EXPECT_EQ(selector & 0x8888, 0);
  return pick_bytes(low, high, selector);
}

inline float rounded_product(float a, float b) {
  const volatile float product = a * b;
  return product;
}

u32 look_up_in_shared(u32 address, u32 word, int index);  // the host has no such memory

constexpr bool kConvertsE4M3 = true;

inline u32 halves_of_e4m3(u32 word, int half) {
  const auto value = [&](int byte) {
    return minifloat_to_float(DType::kE4M3, static_cast<uint8_t>(word >> 8 * byte));
  };
  return pair_of<Real::kF16>(value(2 * half), value(2 * half + 1));
}

inline float saturated_ratio(float a, float b) { return std::fmin(std::fmax(a / b, 0.0F), 1.0F); }

inline u32 add_bytes(u32 bytes, u32 start) {
  return start + (bytes & 0xFF) + (bytes >> 8 & 0xFF) + (bytes >> 16 & 0xFF) + (bytes >> 24);
}

inline u32 mask_and_flip(u32 bits, u32 mask, u32 flip) { return (bits & mask) ^ flip; }

}  // namespace bitkiln::cuda
