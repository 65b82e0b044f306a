// Dot products of bf16 pairs, for rows that are bf16 or split into it. Every code, less any zero
// point, is exactly a bf16 too, and scales come after the sums, so nothing is rounded that the fp32
// engine would keep.
#include "cpu/simd/engine.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

#if defined(__AMX_TILE__)
// The CPUs that have AMX are slow at bf16 dot products in vector registers.
constexpr int kMostFusedRows = 0;
constexpr Engine::Splitting kSplitting{.most_rows = INT32_MAX, .least_unit = 64, .most_bits = 8};
#else
constexpr int kMostFusedRows = 4;
constexpr Engine::Splitting kSplitting{};
#endif

BITKILN_INLINE U32 pair_of(F32 first, F32 second) {
  return as<U32>(first) >> 16 | (as<U32>(second) & 0xFFFF0000);
}

// A quad's two cells hold its slots 0 and 2, and 1 and 3, which is how its 16-bit halves fall.
struct Bf16 {
  using Sum = F32;
  static constexpr int kDepth = 2;
  static constexpr int kBatch = 1;
  static constexpr int kTileVectors = 4;
  static constexpr int kTileRows = 6;
  static constexpr int fused_vectors(int /*rows*/) { return 4; }

  // A register holds twice as many of these as of floats. A difference from a zero point has one
  // bit more than its code.
  template <class Codes>
  static constexpr bool kLooksUp = (Codes::kSubtracts ? 2 : 1) << Codes::kBits <= 2 * kLanes;

  template <class Codes, class... ZeroPoints>
  BITKILN_INLINE static U32 cell(const std::byte* codes, int channel, int slot,
                                 ZeroPoints... zero_points) {
    const int byte = slot / 2 % 2;
    if constexpr (kLooksUp<Codes>) {
      const U32 even = lane_numbers() * 2;
      const U32 table = pair_of(Codes::value_of(even), Codes::value_of(even + 1));
      if constexpr (Codes::kSubtracts) {
        return permute_halves(table,
                              Codes::differences(codes, channel, slot, zero_points...) >> 8 * byte);
      } else {
        return permute_halves(table, Codes::unmasked(codes, channel, slot, byte));
      }
    } else {
      const int first = slot / 4 * 4 + byte;
      return pair_of(Codes::value(codes, channel, first, zero_points...),
                     Codes::value(codes, channel, first + 2, zero_points...));
    }
  }

  BITKILN_INLINE static F32 dot(F32 sum, const U32* cells, const uint32_t* x) {
    return dot_bfloats(sum, cells[0], splat(*x));
  }

  template <class Codes>
  static SpanKernel of() {
    constexpr int kFusedRows = kLooksUp<Codes> ? kMostFusedRows : 0;
    return {multiply_span<Bf16, Codes, kFusedRows>, Codes::kFactor, Codes::kCentre, kFusedRows};
  }
};

SpanKernel kernel_for(const CodeKind& kind) {
  return kind.rounds_to_int8 ? SpanKernel{} : kernel_without_offsets<Bf16>(kind);
}

void encode(const float* values, int count, uint32_t* cells) {
  const U32 lanes = lane_numbers();
  const U32 order = (lanes & ~3U) | (lanes & 1) << 1 | (lanes >> 1 & 1);
  for (int i = 0; i < count; i += kLanes) {
    store(cells + i / Bf16::kDepth, narrow(as<U32>(permute(load<F32>(values + i), order)) >> 16));
  }
}

}  // namespace

extern constinit const Engine kBf16Engine = engine_of<Bf16>("bf16", kernel_for, encode, kSplitting);

}  // namespace bitkiln::cpu::BITKILN_ISA
