#pragma once

#include "cpu/simd/engine.hpp"

// Kernels for a ragged matrix, which scale each weight as they decode it. A cell must be one float.
namespace bitkiln::cpu::BITKILN_ISA {

template <class Codes>
struct RaggedPeriod {
  static constexpr ptrdiff_t kBytes = Codes::kPeriod * kPanel * Codes::kBits / 8;

  const std::byte* codes;
  const uint8_t* units;
  const float* scales;
  const float* offsets;

  BITKILN_INLINE RaggedPeriod(const SpanProduct& product, int channel, int slot)
      : codes(product.codes + slot / Codes::kPeriod * kBytes +
              ptrdiff_t{channel} * Codes::kChannelBytes),
        units(product.unit_in_block + slot),
        scales(product.inner_scales + channel),
        offsets(product.inner_offsets + channel) {}

  BITKILN_INLINE U32 at(int vector, int slot) const {
    const int channel = vector * kLanes;
    const ptrdiff_t entry = ptrdiff_t{units[slot]} * kPanel + channel;
    const F32 value = Codes::value(codes, channel, slot);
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
  template <class Codes>
  static void multiply(const SpanProduct& product) {
    if (product.rows > 1) return multiply_buffered<Arithmetic>(product, decode<Codes>);
    constexpr int kVectors = Arithmetic::fused_vectors(1);
    constexpr int kBytes = RaggedPeriod<Codes>::kBytes * kVectors * kLanes / kPanel;
    const std::byte* ahead = product.codes + kPrefetchDistance;
    for (int channel = 0; channel < kPanel; channel += kVectors * kLanes) {
      Tile<Arithmetic, 1, kVectors> tile;
      tile.clear();
      for (int slot = 0; slot < product.slots; slot += Codes::kPeriod, ahead += kBytes) {
        prefetch_lines<kBytes>(ahead, product.streams_into_l2);
        tile.template accumulate<Codes::kPeriod>(RaggedPeriod<Codes>(product, channel, slot),
                                                 product.x + slot);
      }
      tile.end_unit(product, 0, channel, 0);
    }
  }

  template <class Codes>
  static void decode(const SpanProduct& shared, int channel, Decoded<Arithmetic>& decoded) {
    const SpanProduct product = shared;  // which the stores below cannot alias
    for (int slot = 0; slot < product.slots; slot += Codes::kPeriod) {
      for (int v = 0; v < Arithmetic::kTileVectors; ++v) {
        const RaggedPeriod<Codes> period(product, channel + v * kLanes, slot);
        BITKILN_UNROLL
        for (int i = 0; i < Codes::kPeriod; ++i) decoded[slot + i][v] = period.at(0, i);
      }
    }
  }
};

}  // namespace bitkiln::cpu::BITKILN_ISA
