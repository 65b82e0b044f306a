// Fused multiply-adds in fp32: the engine that runs every format.
#include "cpu/simd/codes/table.hpp"
#include "cpu/simd/codes/trellis.hpp"
#include "cpu/simd/engine.hpp"
#include "cpu/simd/ragged.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

struct Fp32 {
  using Sum = F32;
  static constexpr int kDepth = 1;
  static constexpr int kBatch = 1;
  static constexpr int kTileVectors = kLanes == 4 ? 4 : 2;
  static constexpr int kTileRows = kRegisters * 3 / 4 / kTileVectors;
  static constexpr int fused_vectors(int rows) { return kRegisters == 32 || rows == 1 ? 4 : 2; }

  template <class Codes, class... Tables>
  BITKILN_INLINE static U32 cell(const std::byte* codes, int channel, int slot, Tables... tables) {
    return as<U32>(Codes::value(codes, channel, slot, tables...));
  }

  template <class Codes>
  BITKILN_INLINE static U32 rounded_cell(const std::byte* codes, int channel, int slot,
                                         const float* scales, const float* offsets) {
    const F32 code = Codes::Inner::value(codes, channel, slot) * Codes::Inner::kFactor;
    return as<U32>(Codes::weight(code, load<F32>(scales), load<F32>(offsets)));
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

struct Rounded {
  template <class Codes>
  static SpanKernel of() {
    constexpr int kFusedRows = Codes::kBits == 4 ? 1 : 0;
    return {multiply_span<Fp32, Codes, kFusedRows>, 1, Codes::kCentre, kFusedRows};
  }
};

template <Element kCodebook>
void multiply_trellis(const SpanProduct& span) {
  if (span.rows == 1) return multiply_trellis_row(kCodebook, span);
  multiply_buffered<Fp32>(
      span, [](const SpanProduct& product, int channel, Decoded<Fp32>& decoded) {
        decode_trellis<kCodebook, kTileWidth>(product, channel, reinterpret_cast<float*>(decoded));
      });
}

SpanKernel kernel_for(const CodeKind& kind) {
  switch (kind.element) {
    case Element::kTrellis3Inst:
      return {multiply_trellis<Element::kTrellis3Inst>, 1, 0, 1};
    case Element::kTrellisMcg:
      return {multiply_trellis<Element::kTrellisMcg>, 1, 0, 1};
    case Element::kTrellisMul1:
      return {multiply_trellis<Element::kTrellisMul1>, 1, 0, 1};
    case Element::kTrellisMul1Half:
      return {multiply_trellis<Element::kTrellisMul1Half>, 1, 0, 1};
    case Element::kTable:
      if constexpr (kLanes < kTableEntries) {
        if (kind.table_of_bytes) return Plain::of<ByteTableCodes>();
      }
      return Plain::of<TableCodes>();
    case Element::kInteger:
    case Element::kBinary:
    case Element::kTernary:
    case Element::kE4M3:
    case Element::kE5M2:
    case Element::kE4M3Fnuz:
    case Element::kE5M2Fnuz:
    case Element::kE2M1:
      break;
  }
  return kind.rounds_to_int8 ? integer_kernel<Rounded, RoundedCodes>(kind.bits)
                             : kernel_without_offsets<Plain>(kind);
}

SpanKernel ragged_kernel_for(const CodeKind& kind) {
  return scalar_kernel<Ragged<Fp32>>(kind.element, kind.bits);
}

void encode(const float* values, int count, uint32_t* cells) {
  for (int i = 0; i < count; i += kLanes) store(cells + i, load<F32>(values + i));
}

}  // namespace

extern constinit const Engine kFp32Engine = engine_of<Fp32>("fp32", kernel_for, encode, {});
extern constinit const Engine kRaggedEngine =
    engine_of<Fp32>("fp32", ragged_kernel_for, encode, {});

}  // namespace bitkiln::cpu::BITKILN_ISA
