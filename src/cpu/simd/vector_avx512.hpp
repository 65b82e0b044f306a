#pragma once

// Part of vector.hpp, which describes these functions. Where GCC 12 warns of an uninitialised value
// in its own unmasked intrinsic, the one with a full mask, which is the same instruction, is used.
namespace bitkiln::cpu::BITKILN_ISA {

constexpr __mmask16 kAll = 0xFFFF;

BITKILN_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
BITKILN_INLINE F32 fnma(F32 a, F32 b, F32 c) { return _mm512_fnmadd_ps(a, b, c); }

BITKILN_INLINE F32 round(F32 v) {
  return _mm512_maskz_roundscale_ps(kAll, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

BITKILN_INLINE F32 permute(F32 v, U32 index) {
  return _mm512_maskz_permutexvar_ps(kAll, as<__m512i>(index), v);
}

BITKILN_INLINE Bytes shuffle(Bytes v, Bytes index) {
  return as<Bytes>(_mm512_shuffle_epi8(as<__m512i>(v), as<__m512i>(index)));
}

BITKILN_INLINE U32 interleave_low(U32 a, U32 b) {
  return as<U32>(_mm512_maskz_unpacklo_epi32(kAll, as<__m512i>(a), as<__m512i>(b)));
}

BITKILN_INLINE U32 interleave_high(U32 a, U32 b) {
  return as<U32>(_mm512_maskz_unpackhi_epi32(kAll, as<__m512i>(a), as<__m512i>(b)));
}

BITKILN_INLINE Bytes interleave_bytes(Bytes a, Bytes b, bool high) {
  return as<Bytes>(high ? _mm512_unpackhi_epi8(as<__m512i>(a), as<__m512i>(b))
                        : _mm512_unpacklo_epi8(as<__m512i>(a), as<__m512i>(b)));
}

BITKILN_INLINE Bytes interleave_halves(Bytes a, Bytes b, bool high) {
  return as<Bytes>(high ? _mm512_unpackhi_epi16(as<__m512i>(a), as<__m512i>(b))
                        : _mm512_unpacklo_epi16(as<__m512i>(a), as<__m512i>(b)));
}

BITKILN_INLINE Bytes choose(Bytes v, uint8_t bit, Bytes set, Bytes clear) {
  const __mmask64 has = _mm512_test_epi8_mask(as<__m512i>(v), as<__m512i>(Bytes{} + bit));
  return as<Bytes>(_mm512_mask_mov_epi8(as<__m512i>(clear), has, as<__m512i>(set)));
}

BITKILN_INLINE U32 load_bytes(const void* source) {
  return as<U32>(_mm512_maskz_cvtepu8_epi32(kAll, load<__m128i>(source)));
}

BITKILN_INLINE I16 load_signed_bytes(const void* source) {
  return as<I16>(_mm256_cvtepi8_epi16(load<__m128i>(source)));
}

BITKILN_INLINE I16 byte_times_128(I16 pairs, int index) {
  const __m256i factors = _mm256_set1_epi16(static_cast<int16_t>(128 << 8 * index));
  return as<I16>(_mm256_maddubs_epi16(factors, as<__m256i>(pairs)));
}

BITKILN_INLINE I32 low_half_times(U32 v, uint16_t factor) {
  return as<I32>(_mm512_madd_epi16(as<__m512i>(v), _mm512_set1_epi32(factor)));
}

BITKILN_INLINE I32 sum_of_bytes(U32 v) {
  const __m512i pairs = _mm512_maddubs_epi16(as<__m512i>(v), _mm512_set1_epi8(1));
  return as<I32>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

BITKILN_INLINE U32 widen(I16 v) {
  return as<U32>(_mm512_maskz_cvtepu16_epi32(kAll, as<__m256i>(v)));
}

BITKILN_INLINE I16 narrow(U32 v) {
  return as<I16>(_mm512_maskz_cvtepi32_epi16(kAll, as<__m512i>(v)));
}

BITKILN_INLINE void narrow_bytes(I32 v, void* destination) {
  store(destination, _mm512_maskz_cvtepi32_epi8(kAll, as<__m512i>(v)));
}

BITKILN_INLINE F32 from_half(I16 v) { return _mm512_maskz_cvtph_ps(kAll, as<__m256i>(v)); }

BITKILN_INLINE I16 to_half(F32 v) {
  return as<I16>(_mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

BITKILN_INLINE F32 gather(const float* source, I32 index) {
  const __mmask16 present = _mm512_cmpge_epi32_mask(as<__m512i>(index), __m512i{});
  return _mm512_mask_i32gather_ps(F32{}, present, as<__m512i>(index), source, 4);
}

constexpr bool kDotsSignedCodes = false;

#if defined(__AVX512VNNI__)
#define BITKILN_HAS_BYTE_DOT 1

// GCC 12 copies the sums before and after each use of the intrinsic, so these two are assembly.
BITKILN_INLINE I32 dot_bytes(I32 sums, U32 codes, U32 x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(x));
  return sums;
}
#else
#define BITKILN_HAS_BYTE_DOT 0

// The two halves of dot_bytes. The first leaves two 16-bit sums in each lane, which saturate.
using PairSums = int16_t __attribute__((vector_size(4 * kLanes)));

BITKILN_INLINE PairSums dot_byte_pairs(U32 codes, U32 x) {
  return as<PairSums>(_mm512_maddubs_epi16(as<__m512i>(codes), as<__m512i>(x)));
}

BITKILN_INLINE I32 add_pairs(PairSums sums, int16_t factor) {
  return as<I32>(_mm512_madd_epi16(as<__m512i>(sums), _mm512_set1_epi16(factor)));
}
#endif

#if defined(__AVX512BF16__)
// Adds two products of bf16 numbers to each lane.
BITKILN_INLINE F32 dot_bfloats(F32 sums, U32 a, U32 b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// permute() for 16-bit lanes.
BITKILN_INLINE U32 permute_halves(U32 v, U32 index) {
  return as<U32>(_mm512_permutexvar_epi16(as<__m512i>(index), as<__m512i>(v)));
}
#endif

}  // namespace bitkiln::cpu::BITKILN_ISA
