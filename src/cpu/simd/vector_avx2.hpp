#pragma once

// Part of vector.hpp, which describes these functions.
namespace bitkiln::cpu::BITKILN_ISA {

BITKILN_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
BITKILN_INLINE F32 fnma(F32 a, F32 b, F32 c) { return _mm256_fnmadd_ps(a, b, c); }

BITKILN_INLINE F32 round(F32 v) {
  return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

BITKILN_INLINE F32 permute(F32 v, U32 index) {
  return _mm256_permutevar8x32_ps(v, as<__m256i>(index));
}

BITKILN_INLINE Bytes shuffle(Bytes v, Bytes index) {
  return as<Bytes>(_mm256_shuffle_epi8(as<__m256i>(v), as<__m256i>(index)));
}

BITKILN_INLINE U32 interleave_low(U32 a, U32 b) {
  return as<U32>(_mm256_unpacklo_epi32(as<__m256i>(a), as<__m256i>(b)));
}

BITKILN_INLINE U32 interleave_high(U32 a, U32 b) {
  return as<U32>(_mm256_unpackhi_epi32(as<__m256i>(a), as<__m256i>(b)));
}

BITKILN_INLINE Bytes interleave_bytes(Bytes a, Bytes b, bool high) {
  return as<Bytes>(high ? _mm256_unpackhi_epi8(as<__m256i>(a), as<__m256i>(b))
                        : _mm256_unpacklo_epi8(as<__m256i>(a), as<__m256i>(b)));
}

BITKILN_INLINE Bytes interleave_halves(Bytes a, Bytes b, bool high) {
  return as<Bytes>(high ? _mm256_unpackhi_epi16(as<__m256i>(a), as<__m256i>(b))
                        : _mm256_unpacklo_epi16(as<__m256i>(a), as<__m256i>(b)));
}

BITKILN_INLINE Bytes choose(Bytes v, uint8_t bit, Bytes set, Bytes clear) {
  const U32 on_top = as<U32>(v) << (7 - __builtin_ctz(bit));
  return as<Bytes>(_mm256_blendv_epi8(as<__m256i>(clear), as<__m256i>(set), as<__m256i>(on_top)));
}

BITKILN_INLINE U32 load_bytes(const void* source) {
  return as<U32>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}

BITKILN_INLINE I16 load_signed_bytes(const void* source) {
  return as<I16>(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
}

BITKILN_INLINE I16 byte_times_128(I16 pairs, int index) {
  const __m128i factors = _mm_set1_epi16(static_cast<int16_t>(128 << 8 * index));
  return as<I16>(_mm_maddubs_epi16(factors, as<__m128i>(pairs)));
}

BITKILN_INLINE I32 low_half_times(U32 v, uint16_t factor) {
  return as<I32>(_mm256_madd_epi16(as<__m256i>(v), _mm256_set1_epi32(factor)));
}

BITKILN_INLINE I32 sum_of_bytes(U32 v) {
  const __m256i pairs = _mm256_maddubs_epi16(as<__m256i>(v), _mm256_set1_epi8(1));
  return as<I32>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

BITKILN_INLINE U32 widen(I16 v) { return as<U32>(_mm256_cvtepu16_epi32(as<__m128i>(v))); }

BITKILN_INLINE I16 narrow(U32 v) {
  const auto low = as<__m256i>(v & 0xFFFF);
  return as<I16>(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

BITKILN_INLINE void narrow_bytes(I32 v, void* destination) {
  const auto halves = as<__m128i>(narrow(as<U32>(v) & 0xFF));
  store(destination, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}

BITKILN_INLINE F32 from_half(I16 v) { return _mm256_cvtph_ps(as<__m128i>(v)); }

BITKILN_INLINE I16 to_half(F32 v) {
  return as<I16>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

BITKILN_INLINE F32 gather(const float* source, I32 index) {
  return _mm256_mask_i32gather_ps(F32{}, source, as<__m256i>(index), as<F32>(~index), 4);
}

constexpr bool kDotsSignedCodes = false;

#if defined(__AVXVNNI__)
#define BITKILN_HAS_BYTE_DOT 1

// GCC 12 copies the sums before and after each use of the intrinsic, so this is assembly.
BITKILN_INLINE I32 dot_bytes(I32 sums, U32 codes, U32 x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(x));
  return sums;
}
#else
#define BITKILN_HAS_BYTE_DOT 0

// The two halves of dot_bytes. The first leaves two 16-bit sums in each lane, which saturate.
using PairSums = int16_t __attribute__((vector_size(4 * kLanes)));

BITKILN_INLINE PairSums dot_byte_pairs(U32 codes, U32 x) {
  return as<PairSums>(_mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(x)));
}

BITKILN_INLINE I32 add_pairs(PairSums sums, int16_t factor) {
  return as<I32>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(factor)));
}
#endif

}  // namespace bitkiln::cpu::BITKILN_ISA
