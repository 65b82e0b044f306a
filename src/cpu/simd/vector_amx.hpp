#pragma once

#include "cpu/simd/vector.hpp"

// AMX's eight tile registers. These are assembly since GCC's intrinsics do not tell the compiler
// that they touch memory.
namespace bitkiln::cpu::BITKILN_ISA::tiles {

constexpr int kRows = 16;

struct alignas(64) Shapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

BITKILN_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
BITKILN_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
BITKILN_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
BITKILN_INLINE void load(const void* source, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(row_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
BITKILN_INLINE void store(void* destination, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(destination), "r"(row_bytes), "i"(kTile)
               : "memory");
}

// sums += x · codes, in cells of two bf16 numbers, or of four signed and four unsigned bytes.
template <int kDepth, int kSums, int kX, int kCodes>
BITKILN_INLINE void dot() {
  if constexpr (kDepth == 2) {
    asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(kCodes), "i"(kX), "i"(kSums));
  } else {
    asm volatile("tdpbsud %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(kCodes), "i"(kX), "i"(kSums));
  }
}

}  // namespace bitkiln::cpu::BITKILN_ISA::tiles
