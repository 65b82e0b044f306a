// Dot products of bytes, for integer codes and rows that are rounded or split to int8.
#include "cpu/simd/engine.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

struct Int8 {
  using Sum = I32;
  static constexpr int kDepth = 4;

  template <class Codes>
  static constexpr int kCentre = kDotsSignedCodes&& Codes::kBits == 8 ? 128 : 0;

  template <class Codes>
  BITKILN_INLINE static U32 cell(const std::byte* codes, int channel, int slot) {
    return Codes::quad(codes, channel, slot) ^ kEachByte * kCentre<Codes>;
  }

  // Where codes must be unsigned, the weights are raised by 128.
  BITKILN_INLINE static U32 cell_of(const F32* weights) {
    const auto pair = [&](int i) {
      return as<U32>(__builtin_convertvector(fma(weights[i + 1], splat(256.0F), weights[i]), I32));
    };
    const U32 raised = pair(0) + (pair(2) << 16) + kEachByte * 128;
    return kDotsSignedCodes ? raised ^ kEachByte * 128 : raised;
  }

#if BITKILN_HAS_BYTE_DOT
  static constexpr int kMaxBits = 8;
  static constexpr Engine::Splitting kSplitting{.most_rows = 4, .least_unit = 32};
  static constexpr int kBatch = 1;
  static constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
  static constexpr int kTileRows = 6;
  static constexpr int fused_vectors(int rows) { return kRegisters == 32 || rows <= 2 ? 4 : 2; }

  BITKILN_INLINE static I32 dot(I32 sum, const U32* cells, const uint32_t* x) {
    return dot_bytes(sum, cells[0], splat(*x));
  }
#else
  // Widening takes as long as multiplying, so it is shared by as many products as 16 bits hold.
  static constexpr int kMaxBits = 5;
  static constexpr Engine::Splitting kSplitting{.most_rows = 1, .least_unit = 128};
  static constexpr int kBatch = 4;
  static constexpr int kTileVectors = kRegisters / 16;
  static constexpr int kTileRows = 8;
  static constexpr int fused_vectors(int /*rows*/) { return kTileVectors; }

  BITKILN_INLINE static I32 dot(I32 sum, const U32* cells, const uint32_t* x) {
    PairSums pairs{};
    BITKILN_UNROLL
    for (int i = 0; i < kBatch; ++i) pairs += dot_byte_pairs(cells[i], splat(x[i]));
    return sum + add_pairs(pairs);
  }
#endif

  template <class Codes>
  static SpanKernel of() {
    if constexpr (Codes::kBits > kMaxBits) {
      return {};
    } else {
      constexpr int kFusedRows = 4;
      return {multiply_span<Int8, Codes, kFusedRows>, 1, kCentre<Codes>, kFusedRows};
    }
  }
};

SpanKernel kernel_for(Element element, int bits, bool rounds_to_int8) {
  if (element != Element::kInteger) return {};
  if (!rounds_to_int8) return integer_kernel<Int8>(bits);
  if (bits != 4 || Int8::kMaxBits < 8) return {};
  using Codes = RoundedCodes<4>;
  return {multiply_span<Int8, Codes, 0>, 1, Codes::kCentre, 0, !kDotsSignedCodes};
}

void encode(const float* values, int count, uint32_t* cells) {
  for (int i = 0; i < count; i += kLanes) {
    narrow_bytes(__builtin_convertvector(load<F32>(values + i), I32), cells + i / Int8::kDepth);
  }
}

}  // namespace

extern constinit const Engine kInt8Engine =
    engine_of<Int8>("int8", kernel_for, encode, Int8::kSplitting);

}  // namespace bitkiln::cpu::BITKILN_ISA
