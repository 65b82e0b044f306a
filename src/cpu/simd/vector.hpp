#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

// The vector layer: the compiler's vector types and their operators, and a function for each thing
// that those cannot say. Every file here is compiled once per instruction set, into the namespace
// BITKILN_ISA. It may call no inline function from outside that namespace, not even std::min, as
// the linker could then give its copy to callers on a CPU without these instructions.

#define BITKILN_INLINE [[gnu::always_inline]] inline
#define BITKILN_UNROLL _Pragma("GCC unroll 32")

namespace bitkiln::cpu::BITKILN_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#endif

constexpr int kCacheLine = 64;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(2 * kLanes)));  // half a register

template <class To, class From>
BITKILN_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
BITKILN_INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
BITKILN_INLINE void store(void* destination, T value) {
  __builtin_memcpy(destination, &value, sizeof(T));
}

// Subtracting zero changes no value, not even -0, so this is only a broadcast.
BITKILN_INLINE F32 splat(float value) { return value - F32{}; }
BITKILN_INLINE U32 splat(uint32_t value) { return value - U32{}; }

BITKILN_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
BITKILN_INLINE F32 to_float(U32 small) { return to_float(as<I32>(small)); }
BITKILN_INLINE F32 to_float(F32 value) { return value; }

template <class T>
BITKILN_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
BITKILN_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

BITKILN_INLINE U32 lane_numbers() {
  constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<U32>(kNumbers);
}

}  // namespace bitkiln::cpu::BITKILN_ISA

// Each of these defines:
//   fma(a, b, c), fnma(a, b, c)   c + a · b and c − a · b, rounded once
//   round(v)                      to the nearest integer, with ties to even
//   permute(v, index)             lane index[i] mod kLanes of v
//   shuffle(v, index)             byte index[i] of the same 16 bytes of v; 0 if its top bit is set
//   interleave_low, _high(a, b)   in each 16 bytes, the lanes a0 b0 a1 b1, or a2 b2 a3 b3
//   interleave_bytes, _halves(a, b, high)   the same for 8 and for 16 bits
//   choose(v, bit, set, clear)    each byte of `set` where that of v has the bit, else of `clear`
//   load_bytes, load_signed_bytes kLanes bytes, widened to U32 and to I16
//   byte_times_128(pairs, index)  of the low or high signed byte of each 16-bit lane
//   low_half_times(v, factor)     of the signed low half of each lane
//   sum_of_bytes(v)               of each lane's four unsigned bytes
//   widen, narrow, narrow_bytes   between 32-bit lanes and their low halves or bytes
//   from_half, to_half            between fp32 and the bits of fp16
//   gather(source, index)         zero where the index is negative
//   dot_bytes(sums, codes, x)     if BITKILN_HAS_BYTE_DOT, adds four products of bytes to a lane.
//                                 x is signed, and so are the codes if kDotsSignedCodes
#if defined(__AVX512F__)
#include "cpu/simd/vector_avx512.hpp"
#elif defined(__AVX2__)
#include "cpu/simd/vector_avx2.hpp"
#else
#include "cpu/simd/vector_neon.hpp"
#endif

namespace bitkiln::cpu::BITKILN_ISA {

// Exchanges each lane with the one `distance`, a power of two, away.
template <class Vector>
BITKILN_INLINE Vector swap_lanes(Vector v, uint32_t distance) {
  return as<Vector>(permute(as<F32>(v), lane_numbers() ^ distance));
}

BITKILN_INLINE float sum_of_lanes(F32 v) {
  BITKILN_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) v += swap_lanes(v, distance);
  return v[0];
}

// Magnitudes order as their bits do, with NaN above infinity.
BITKILN_INLINE I32 magnitude_bits(F32 v) { return as<I32>(v) & 0x7FFFFFFF; }

BITKILN_INLINE float largest_magnitude(I32 bits) {
  BITKILN_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    bits = max(bits, swap_lanes(bits, distance));
  }
  return as<F32>(bits)[0];
}

BITKILN_INLINE F32 nearest_int8(F32 v) { return min(max(round(v), splat(-128.0F)), splat(127.0F)); }

// Byte `index` of each lane in that lane's top byte, with zeros below.
BITKILN_INLINE U32 byte_on_top(U32 v, int index) {
  if (index == 0) return v << 24;
  if (index == 3) return v & 0xFF000000;
  const U32 picks = ((lane_numbers() & 3) * 4 + static_cast<uint32_t>(index)) << 24 | 0x808080;
  return as<U32>(shuffle(as<Bytes>(v), as<Bytes>(picks)));
}

// Makes the compiler compute `v`, and forget what it holds.
template <class Vector>
BITKILN_INLINE void obscure(Vector& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
}

BITKILN_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 3); }
BITKILN_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

template <int kBytes>
BITKILN_INLINE void prefetch_lines(const std::byte* first, bool to_l2) {
  if (to_l2) {
    asm("" : "+r"(first));  // or else each address is worked out before the branch, in a register
    BITKILN_UNROLL
    for (int i = 0; i < kBytes; i += kCacheLine) prefetch_to_l2(first + i);
  } else {
    BITKILN_UNROLL
    for (int i = 0; i < kBytes; i += kCacheLine) prefetch(first + i);
  }
}

}  // namespace bitkiln::cpu::BITKILN_ISA
