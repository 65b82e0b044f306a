#pragma once

#include "cpu/simd/vector.hpp"

// Loops over arrays of any length, which touch nothing past their ends.
namespace bitkiln::cpu::BITKILN_ISA {

BITKILN_INLINE F32 from_bfloat(I16 v) { return as<F32>(widen(v) << 16); }

BITKILN_INLINE I16 to_bfloat(F32 v) {
  const auto bits = as<U32>(v);
  const U32 rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return narrow((magnitude_bits(v) > 0x7F800000 ? bits | 0x400000 : rounded) >> 16);
}

// Up to a vector's worth of an array's entries.
struct Piece {
  int64_t first;
  int64_t count;

  template <class Vector>
  BITKILN_INLINE Vector read(const void* array) const {
    constexpr size_t kSize = sizeof(Vector) / kLanes;
    Vector v{};
    __builtin_memcpy(&v, static_cast<const std::byte*>(array) + first * kSize, count * kSize);
    return v;
  }

  template <class Vector>
  BITKILN_INLINE void write(void* array, Vector v) const {
    constexpr size_t kSize = sizeof(Vector) / kLanes;
    __builtin_memcpy(static_cast<std::byte*>(array) + first * kSize, &v, count * kSize);
  }
};

template <class Body>
[[gnu::flatten]] inline void for_pieces(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(Piece{first, kLanes});
  if (first < count) body(Piece{first, count % kLanes});
}

}  // namespace bitkiln::cpu::BITKILN_ISA
