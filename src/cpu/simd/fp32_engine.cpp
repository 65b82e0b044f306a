// Fused multiply-adds in fp32: the engine that runs every format.
#include "cpu/simd/codes.hpp"
#include "cpu/simd/tile.hpp"
#include "cpu/simd/trellis.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

struct Fp32 {
  using Sum = F32;
  static constexpr int kDepth = 1;
  static constexpr int kBatch = 1;
  static constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
  static constexpr int kTileRows = kRegisters * 3 / 4 / kTileVectors;
  static constexpr int fused_vectors(int rows) { return kRegisters == 32 || rows == 1 ? 4 : 2; }

  template <class Codes>
  BITKILN_INLINE static U32 cell(const std::byte* codes, int channel, int slot) {
    return as<U32>(Codes::value(codes, channel, slot));
  }

  BITKILN_INLINE static F32 dot(F32 sum, const U32* cells, const uint32_t* x) {
    return fma(as<F32>(cells[0]), splat(load<float>(x)), sum);
  }
};

constexpr int kTileWidth = Fp32::kTileVectors * kLanes;

struct Plain {
  template <class Codes>
  static SpanKernel of() {
    constexpr int kFusedRows = Codes::kBits == 4 ? 4 : 1;
    return {multiply_span<Fp32, Codes, kFusedRows>, Codes::kFactor, Codes::kCentre, kFusedRows};
  }
};

template <Decoder<Fp32> kDecoder>
void multiply_decoded(const SpanProduct& product) {
  multiply_buffered<Fp32>(product, kDecoder);
}

struct Rounded {
  template <class Codes>
  static void decode_and_round(const SpanProduct& product, int channel, Decoded<Fp32>& decoded) {
    decode<Fp32, Codes>(product, channel, decoded);
    const SpanProduct local = product;  // which the stores below cannot alias
    for (int slot = 0, entry = channel; slot < local.slots; entry += kPanel) {
      for (const int end = slot + local.unit; slot < end; ++slot) {
        for (int v = 0; v < Fp32::kTileVectors; ++v) {
          U32& cell = decoded[slot][v];
          cell = as<U32>(rounded_weight<Codes>(as<F32>(cell), local, entry + v * kLanes));
        }
      }
    }
  }

  template <class Codes>
  static SpanKernel of() {
    return {multiply_decoded<decode_and_round<Codes>>, 1, Codes::kCentre, 0};
  }
};

template <Element kCodebook>
void decode_tiles(const SpanProduct& product, int channel, Decoded<Fp32>& decoded) {
  decode_trellis<kCodebook, kTileWidth>(product, channel, reinterpret_cast<float*>(decoded));
}

SpanKernel kernel_for(Element element, int bits, bool rounds_to_int8) {
  switch (element) {
    case Element::kTrellis3Inst:
      return {multiply_decoded<decode_tiles<Element::kTrellis3Inst>>, 1, 0, 0};
    case Element::kTrellisMcg:
      return {multiply_decoded<decode_tiles<Element::kTrellisMcg>>, 1, 0, 0};
    case Element::kTrellisMul1:
      return {multiply_decoded<decode_tiles<Element::kTrellisMul1>>, 1, 0, 0};
    default:
      return rounds_to_int8 ? integer_kernel<Rounded>(bits) : scalar_kernel<Plain>(element, bits);
  }
}

void encode(const float* values, int count, uint32_t* cells) {
  for (int i = 0; i < count; i += kLanes) store(cells + i, load<F32>(values + i));
}

}  // namespace

extern const Engine kFp32Engine{"fp32", Fp32::kDepth, 0, 0, kernel_for, encode, spin<Fp32>};

}  // namespace bitkiln::cpu::BITKILN_ISA
