#pragma once

// Part of vector.hpp, which describes these functions.
namespace bitkiln::cpu::BITKILN_ISA {

BITKILN_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
BITKILN_INLINE F32 fnma(F32 a, F32 b, F32 c) { return vfmsq_f32(c, a, b); }
BITKILN_INLINE F32 round(F32 v) { return vrndnq_f32(v); }
BITKILN_INLINE Bytes shuffle(Bytes v, Bytes index) { return vqtbl1q_u8(v, index); }

BITKILN_INLINE F32 permute(F32 v, U32 index) {
  return as<F32>(shuffle(as<Bytes>(v), as<Bytes>((index & 3) * 0x04040404 + 0x03020100)));
}

BITKILN_INLINE U32 interleave_low(U32 a, U32 b) { return vzip1q_u32(a, b); }

BITKILN_INLINE U32 interleave_high(U32 a, U32 b) { return vzip2q_u32(a, b); }

BITKILN_INLINE Bytes interleave_bytes(Bytes a, Bytes b, bool high) {
  return high ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
}

BITKILN_INLINE Bytes interleave_halves(Bytes a, Bytes b, bool high) {
  return as<Bytes>(high ? vzip2q_u16(as<uint16x8_t>(a), as<uint16x8_t>(b))
                        : vzip1q_u16(as<uint16x8_t>(a), as<uint16x8_t>(b)));
}

BITKILN_INLINE Bytes choose(Bytes v, uint8_t bit, Bytes set, Bytes clear) {
  return (v & bit) != 0 ? set : clear;
}

BITKILN_INLINE I32 low_half_times(U32 v, uint16_t factor) {
  return vmull_n_s16(vmovn_s32(as<I32>(v)), static_cast<int16_t>(factor));
}

BITKILN_INLINE I32 sum_of_bytes(U32 v) {
  return as<I32>(vdotq_u32(U32{}, as<Bytes>(v), vdupq_n_u8(1)));
}

BITKILN_INLINE U32 widen(I16 v) { return vmovl_u16(as<uint16x4_t>(v)); }
BITKILN_INLINE I16 narrow(U32 v) { return as<I16>(vmovn_u32(v)); }

BITKILN_INLINE I16 load_signed_bytes(const void* source) {
  return vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(load<uint32_t>(source)))));
}

BITKILN_INLINE I16 byte_times_128(I16 pairs, int index) {
  return (index == 0 ? pairs << 8 : pairs & int16_t{-0x100}) >> 1;
}

BITKILN_INLINE U32 load_bytes(const void* source) {
  return widen(load_signed_bytes(source)) & 0xFF;
}

BITKILN_INLINE void narrow_bytes(I32 v, void* destination) {
  store(destination, as<U32>(shuffle(as<Bytes>(v), as<Bytes>(splat(0x0C080400U))))[0]);
}

BITKILN_INLINE F32 from_half(I16 v) { return vcvt_f32_f16(as<float16x4_t>(v)); }
BITKILN_INLINE I16 to_half(F32 v) { return as<I16>(vcvt_f16_f32(v)); }

BITKILN_INLINE F32 gather(const float* source, I32 index) {
  F32 values{};
  for (int i = 0; i < kLanes; ++i) values[i] = index[i] < 0 ? 0.0F : source[index[i]];
  return values;
}

constexpr bool kDotsSignedCodes = true;
#define BITKILN_HAS_BYTE_DOT 1

BITKILN_INLINE I32 dot_bytes(I32 sums, U32 codes, U32 x) {
  return vdotq_s32(sums, as<int8x16_t>(codes), as<int8x16_t>(x));
}

}  // namespace bitkiln::cpu::BITKILN_ISA
