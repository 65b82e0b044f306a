#pragma once

#include "cuda/kernels/ptx/pairs.cuh"

// Single elements of arrays in global memory, whose type may be known only at run time.
namespace bitkiln::cuda {

BITKILN_INLINE const char* address_of(const void* array, Real type, i64 index) {
  return static_cast<const char*>(array) + index * (type == Real::kF32 ? 4 : 2);
}

BITKILN_INLINE float load_real(const void* array, Real type, i64 index) {
  if (type == Real::kF32) return static_cast<const float*>(array)[index];
  const u32 bits = static_cast<const unsigned short*>(array)[index];
  return type == Real::kF16 ? float_of_half<Real::kF16>(bits, 0)
                            : float_of_half<Real::kBF16>(bits, 0);
}

// The same for an array that no kernel in flight writes. It has no branch, so that several of these
// are in flight at once.
BITKILN_INLINE float load_weight(const void* array, Real type, i64 index) {
  u32 bits;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; @!p ld.global.u16 %0, [%1];}"
      : "=r"(bits)
      : "l"(address_of(array, type, index)), "r"(u32{type == Real::kF32}));
  const float narrow = float_of_half<Real::kF16>(bits, 0);
  return type == Real::kF16 ? narrow : float_from_bits(bits << (type == Real::kBF16 ? 16 : 0));
}

template <Real kType>
BITKILN_INLINE void store_real(void* array, i64 index, float value) {
  if constexpr (kType == Real::kF32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<unsigned short*>(array)[index] = pair_of<kType>(value, value);
  }
}

}  // namespace bitkiln::cuda
