#pragma once

#include "cpu/simd/codes.hpp"
#include "cpu/simd/tile.hpp"

#if defined(__AMX_TILE__)
#include "cpu/simd/buffered_amx.hpp"
#else
#include "cpu/simd/buffered.hpp"
#endif

// Makes an Engine of an arithmetic.
namespace bitkiln::cpu::BITKILN_ISA {

template <class Arithmetic, class Codes, int kFusedRows>
void multiply_span(const SpanProduct& product) {
  if constexpr (kFusedRows == 0) {
    multiply_buffered<Arithmetic>(product, decode<Arithmetic, Codes>);
  } else if (product.rows == kFusedRows) {
    // Where decoding is this quick, one row's few sums of floats would wait on each other.
    if constexpr (kFusedRows == 1 && Codes::kBits <= 5 && kLanes == 16 && Arithmetic::kDepth < 4) {
      if (!product.keeps_order) return multiply_fused<Arithmetic, Codes, 1, 2>(product);
    }
    multiply_fused<Arithmetic, Codes, kFusedRows>(product);
  } else {
    multiply_span<Arithmetic, Codes, kFusedRows - 1>(product);
  }
}

template <class Arithmetic>
constexpr Engine engine_of(const char* name, decltype(Engine::kernel_for) kernel_for,
                           decltype(Engine::encode) encode, const Engine::Splitting& splitting) {
#if defined(__AMX_TILE__)
  return {name,
          Arithmetic::kDepth,
          splitting,
          kernel_for,
          encode,
          spin<Arithmetic>,
          claim_registers<Arithmetic>,
          release_registers};
#else
  return {name,   Arithmetic::kDepth, splitting, kernel_for,
          encode, spin<Arithmetic>,   nullptr,   nullptr};
#endif
}

}  // namespace bitkiln::cpu::BITKILN_ISA
