#pragma once

#include "cpu/simd/vector.hpp"

// Loops over arrays of any length, which touch nothing past their ends.
namespace bitkiln::cpu::BITKILN_ISA {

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
