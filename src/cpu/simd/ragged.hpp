#pragma once

#include "cpu/simd/engine.hpp"

// Kernels for a ragged matrix, which scale each weight as they decode it. A cell must be one float.
// Scaling takes longer than decoding, so their loops are unrolled for only one quad.
namespace bitkiln::cpu::BITKILN_ISA {

template <class Codes>
struct RaggedQuad {
  const std::byte* codes;
  const uint8_t* units;
  const float* scales;
  const float* offsets;
  unsigned quad = 0;

  BITKILN_INLINE RaggedQuad(const SpanProduct& product, int channel)
      : codes(product.codes + ptrdiff_t{channel} * Codes::kChannelBytes),
        units(product.unit_in_block),
        scales(product.inner_scales + channel),
        offsets(product.inner_offsets + channel) {}

  BITKILN_INLINE U32 at(int vector, int byte) const {
    const int channel = vector * kLanes;
    const size_t entry = size_t{units[size_t{quad} * 4 + byte]} * kPanel + channel;
    const F32 value = Codes::value(codes, channel, {quad, byte});
    const F32 offset = load<F32>(offsets + entry);
    return as<U32>(fma(value, splat(Codes::kFactor), -offset) * load<F32>(scales + entry));
  }
};

template <class Arithmetic>
struct Ragged {
  template <class Codes>
  static SpanKernel of() {
    return {multiply<Codes>, 1, Codes::kCentre, 1};
  }

 private:
  static constexpr unsigned kQuads = kSpan / 4;  // a ragged matrix has whole spans

  template <class Codes>
  static void multiply(const SpanProduct& product) {
    if (product.rows > 1) return multiply_buffered<Arithmetic>(product, decode<Codes>);
    constexpr int kVectors = Arithmetic::fused_vectors(1);
    constexpr int kBytes = 4 * kVectors * kLanes * Codes::kBits / 8;
    const std::byte* ahead = product.codes + kPrefetchDistance;
    for (int channel = 0; channel < kPanel; channel += kVectors * kLanes) {
      Tile<Arithmetic, 1, kVectors> tile;
      tile.clear();
      for (RaggedQuad<Codes> next(product, channel); next.quad < kQuads; ++next.quad) {
        prefetch_lines<kBytes>(ahead, product.streams_into_l2);
        ahead += kBytes;
        tile.template accumulate<4>(next, product.x + size_t{next.quad} * 4);
      }
      tile.end_unit(product, 0, channel, 0);
    }
  }

  template <class Codes>
  static void decode(const SpanProduct& product, int channel, Decoded<Arithmetic>& decoded) {
    constexpr int kVectors = Arithmetic::kTileVectors;
    for (RaggedQuad<Codes> next(product, channel); next.quad < kQuads; ++next.quad) {
      U32 cells[4 * kVectors];  // all are made first, since a store could alias the codes
      BITKILN_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) cells[i] = next.at(i % kVectors, i / kVectors);
      BITKILN_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i)
        decoded[size_t{next.quad} * 4 + i / kVectors][i % kVectors] = cells[i];
    }
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
