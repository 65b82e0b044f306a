#pragma once

#include "cuda/kernels/linear/config.hpp"

#define BITKILN_INLINE __device__ __forceinline__
#define BITKILN_UNROLL _Pragma("unroll")
#define BITKILN_ROLLED _Pragma("unroll 1")

// Arithmetic on two 16-bit floats in one register. The tests have a host twin of this file.
namespace bitkiln::cuda {

template <Real kType>
BITKILN_INLINE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (kType == Real::kF16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

BITKILN_INLINE u32 half_pair_clamp(u32 pair, u32 least, u32 most) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(least));
  asm("min.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(most));
  return pair;
}

template <Real kType>
BITKILN_INLINE u32 pair_of(float low, float high) {
  u32 d;
  if constexpr (kType == Real::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  }
  return d;
}

BITKILN_INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
BITKILN_INLINE u32 bits_of_float(float value) { return __float_as_uint(value); }

BITKILN_INLINE u32 count_ones(u32 bits) { return __popc(bits); }

// Half 0 is the low one.
template <Real kType>
BITKILN_INLINE float float_of_half(u32 pair, int half) {
  if constexpr (kType == Real::kBF16)
    return float_from_bits(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  float value;
  if (half == 0) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(value) : "r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(value) : "r"(pair));
  }
  return value;
}

// Written as moves, which ptxas turns into a free operand modifier of the instruction that uses it.
BITKILN_INLINE u32 repeat_half(u32 pair, int half) {
  u32 d;
  if (half == 0) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(d) : "r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(d) : "r"(pair));
  }
  return d;
}

// Byte i of the result is the byte of high:low that nibble i of `selector` names.
BITKILN_INLINE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

// The same for a selector that is not a constant. The top bit of each of its nibbles must be clear,
// which spares the mask that __byte_perm applies.
BITKILN_INLINE u32 look_up_bytes(u32 low, u32 high, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}

// No addition is fused with it.
BITKILN_INLINE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// The word at `address` + 128 · byte `index` of `word`, in shared memory that no longer changes.
BITKILN_INLINE u32 look_up_in_shared(u32 address, u32 word, int index) {
  u32 d;
  asm("dp4a.u32.u32 %0, %1, %2, %3; ld.shared.u32 %0, [%0];"
      : "=r"(d)
      : "r"(word), "r"(128U << 8 * index), "r"(address));
  return d;
}

constexpr bool kConvertsE4M3 = __CUDA_ARCH__ >= 890;

// The two e4m3 numbers in one half of `word`, as float16.
BITKILN_INLINE u32 halves_of_e4m3(u32 word, int half) {
  u32 d;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(d)
      : "h"(static_cast<unsigned short>(word >> 16 * half)));
  return d;
}

// Roughly a / b, clamped to [0, 1]. NaN gives 0.
BITKILN_INLINE float saturated_ratio(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return __saturatef(a * b);
}

BITKILN_INLINE u32 add_bytes(u32 bytes, u32 start) {
  asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(start) : "r"(bytes));
  return start;
}

// (bits & mask) ^ flip. The compiler spends two instructions on it when both are constants.
BITKILN_INLINE u32 mask_and_flip(u32 bits, u32 mask, u32 flip) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(d) : "r"(bits), "r"(mask), "r"(flip));
  return d;
}

}  // namespace bitkiln::cuda
