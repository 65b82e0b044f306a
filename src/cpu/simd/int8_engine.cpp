// Dot products of bytes, for integer or FP4 codes, and rows that are rounded or split to int8.
#include "cpu/simd/engine.hpp"
#include "cpu/simd/one_row.hpp"
#include "cpu/simd/rounded_row.hpp"

#if !BITKILN_HAS_BYTE_DOT
#include "cpu/simd/narrow_tiles.hpp"
#endif

#if defined(__AMX_TILE__)
namespace bitkiln::cpu::avx512_vnni {
extern const Engine kInt8Engine;
}
#endif

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

// AMX's tiles serve only many rows. For few, it borrows the kernels of VNNI, whose cells are alike.
#if defined(__AMX_TILE__)
constexpr bool kBorrowsFewRows = true;
#else
constexpr bool kBorrowsFewRows = false;
#endif

// For 4-bit codes that round. Byte i of [quarter][unit][channel] is the weight of code 4·quarter +
// i.
constexpr ptrdiff_t kQuarterWords = ptrdiff_t{kSpanUnits} * kPanel;
using WeightTables = float[4 * kQuarterWords];

// Twice an FP4 value is an integer from -12 to 12, so 12 more makes an unsigned operand.
struct RaisedE2M1Codes : Quads<4> {
  static constexpr int kLargest = 24;

  BITKILN_INLINE static U32 quad(const std::byte* codes, int channel, Slot slot) {
    constexpr uint32_t kOperands[] = {0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608};
    U32 table{};
    BITKILN_UNROLL
    for (int i = 0; i < kLanes; ++i) table[i] = kOperands[i % 4];
    return as<U32>(shuffle(as<Bytes>(table), as<Bytes>(Quads<4>::quad(codes, channel, slot))));
  }
};

// For unsigned operands of up to kWidth bits.
template <int kWidth>
struct Int8 {
  using Sum = I32;
  static constexpr int kDepth = 4;

  template <class Codes>
  static constexpr int kCentre = kDotsSignedCodes&& Codes::kBits == 8 ? 128 : 0;

  template <class Codes>
  BITKILN_INLINE static U32 cell(const std::byte* codes, int channel, int slot) {
    return Codes::quad(codes, channel, slot) ^ kEachByte * kCentre<Codes>;
  }

  // In place of scales, this takes WeightTables. A shuffle reaches one word for each channel.
  template <class Codes>
  BITKILN_INLINE static U32 rounded_cell(const std::byte* codes, int channel, int slot,
                                         const float* tables, const float* /*offsets*/) {
    const U32 quad = Codes::unmasked(codes, channel, slot, 0);
    const auto index = as<Bytes>((quad & kEachByte * 3) | (lane_numbers() & 3) * 4 * kEachByte);
    const auto half = [&](int quarter) __attribute__((always_inline)) {
      const float* words = tables + quarter * kQuarterWords;
      return choose(as<Bytes>(quad), 4, shuffle(load<Bytes>(words + kQuarterWords), index),
                    shuffle(load<Bytes>(words), index));
    };
    return as<U32>(choose(as<Bytes>(quad), 8, half(2), half(0)));
  }

#if BITKILN_HAS_BYTE_DOT
  static constexpr Engine::Splitting kSplitting{.most_rows = 4, .least_unit = 32, .most_bits = 8};
  static constexpr int kBatch = 1;
  static constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
  static constexpr int kTileRows = 6;
  static constexpr int fused_vectors(int rows) { return kRegisters == 32 || rows <= 2 ? 4 : 2; }

  BITKILN_INLINE static I32 dot(I32 sum, const U32* cells, const uint32_t* x) {
    return dot_bytes(sum, cells[0], splat(*x));
  }
#else
  static constexpr Engine::Splitting kSplitting{.most_rows = 1, .least_unit = 32, .most_bits = 7};
  static constexpr int kBatch = 4;
  static constexpr int kTileVectors = kRegisters / 16;
  static constexpr int kTileRows = 8;
  static constexpr int fused_vectors(int rows) { return rows == 1 ? 4 : 2; }

  // Widening takes as long as multiplying, so it is shared by as many products as 16 bits hold.
  BITKILN_INLINE static I32 dot(I32 sum, const U32* cells, const uint32_t* x) {
    if constexpr (kWidth == 8) {  // where they do not hold even one pair
      PairSums low{};
      PairSums high{};
      BITKILN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        low += dot_byte_pairs(cells[i] & kEachByte * 15, splat(x[i]));
        high += dot_byte_pairs(cells[i] >> 4 & kEachByte * 15, splat(x[i]));
      }
      return sum + add_pairs(low, 1) + add_pairs(high, 16);
    } else {
      constexpr int kShared = 1 << (7 - kWidth);
      BITKILN_UNROLL
      for (int first = 0; first < kBatch; first += kShared) {
        PairSums pairs{};
        BITKILN_UNROLL
        for (int i = first; i < first + kShared; ++i)
          pairs += dot_byte_pairs(cells[i], splat(x[i]));
        sum += add_pairs(pairs, 1);
      }
      return sum;
    }
  }
#endif
};

// Widths that multiply alike share their code.
template <int kBits>
using Int8For = Int8<(BITKILN_HAS_BYTE_DOT ? 8 : max(kBits, 5))>;

constexpr int kFusedRows = kBorrowsFewRows ? 0 : 4;

template <class Codes>
void multiply_integers(const SpanProduct& product) {
#if !BITKILN_HAS_BYTE_DOT
  if constexpr (kRegisters == 16 && Codes::kBits <= 4) {
    if (product.rows > kFusedRows) return multiply_narrow<Codes>(product);
  }
#endif
  multiply_span<Int8For<Codes::kBits>, Codes, kFusedRows>(product);
}

struct Plain {
  template <class Codes>
  static SpanKernel of() {
    using Arithmetic = Int8For<Codes::kBits>;
    return {multiply_integers<Codes>, 1, Arithmetic::template kCentre<Codes>, kFusedRows};
  }
};

constexpr int kRoundedFusedRows = kBorrowsFewRows ? 0 : 2;

// A unit has many more codes than they have values, so each value is rounded only once.
void multiply_rounded(const SpanProduct& shared) {
  if (!kBorrowsFewRows && shared.rows == 1 && shared.unit >= kRoundedStep)
    return multiply_rounded_row(shared);
  alignas(64) WeightTables tables;
  alignas(64) float ones_or_nans[kQuarterWords];
  for (int entry = 0; entry < shared.slots / shared.unit * kPanel; entry += kLanes) {
    const auto scale = load<F32>(shared.inner_scales + entry);
    const auto offset = load<F32>(shared.inner_offsets + entry);
    BITKILN_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      store(tables + quarter * kQuarterWords + entry, rounded_operands(quarter, scale, offset));
    }
    store(ones_or_nans + entry, one_or_nan(scale));
  }
  SpanProduct product = shared;
  product.inner_scales = tables;
  product.scales = ones_or_nans;
  multiply_span<Int8For<8>, RoundedCodes<4>, kRoundedFusedRows>(product);
}

SpanKernel span_kernel_for(const CodeKind& kind) {
  if (kind.element == Element::kE2M1 && !kind.rounds_to_int8) {
    return {multiply_span<Int8For<5>, RaisedE2M1Codes, kFusedRows>, 0.5F,
            -RaisedE2M1Codes::kLargest / 4, kFusedRows};
  }
  if (kind.element != Element::kInteger) return {};
  if (!kind.rounds_to_int8) return integer_kernel<Plain>(kind.bits);
  if (kind.bits != 4) return {};
  return {multiply_rounded, 1, RoundedCodes<4>::kCentre, kRoundedFusedRows, !kDotsSignedCodes};
}

#if defined(__AMX_TILE__)
SpanKernel kernel_for(const CodeKind& kind) {
  SpanKernel kernel = avx512_vnni::kInt8Engine.kernel_for(kind);
  kernel.multiply_many = span_kernel_for(kind).multiply;
  return kernel;
}
#else
// Wider codes keep the memory busy without a kernel of their own.
template <int kBits = 6>
RowKernel integer_row_kernel(int bits, int unit) {
  if constexpr (kBits > 2) {
    if (bits < kBits) return integer_row_kernel<kBits - 1>(bits, unit);
  }
  return bits == kBits ? row_kernel<Quads<kBits>, (1 << kBits) - 1>(unit) : nullptr;
}

SpanKernel kernel_for(const CodeKind& kind) {
  SpanKernel kernel = span_kernel_for(kind);
  if (kernel.multiply == nullptr || kind.rounds_to_int8) return kernel;
  kernel.multiply_row = kind.element == Element::kE2M1
                            ? row_kernel<RaisedE2M1Codes, RaisedE2M1Codes::kLargest>(kind.unit)
                            : integer_row_kernel(kind.bits, kind.unit);
  return kernel;
}
#endif

void encode(const float* values, int count, uint32_t* cells) {
  for (int i = 0; i < count; i += kLanes) {
    narrow_bytes(__builtin_convertvector(load<F32>(values + i), I32),
                 cells + i / Int8For<4>::kDepth);
  }
}

}  // namespace

extern constinit const Engine kInt8Engine =
    engine_of<Int8For<4>>("int8", kernel_for, encode, Int8For<4>::kSplitting);

}  // namespace bitkiln::cpu::BITKILN_ISA
