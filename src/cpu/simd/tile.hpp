#pragma once

#include <type_traits>

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/vector.hpp"

// The multiplication, written once. An *arithmetic* says what a cell is, and how to make and
// multiply cells:
//   kDepth, kBatch        slots in a cell, and cells in one dot()
//   Sum                   the type of a vector of sums
//   cell<Codes>(codes, channel, slot, tables...)   with zero points if Codes::kSubtracts, or with
//   the
//                         values of the codes if Codes::kTakesTable
//   rounded_cell<Codes>(codes, channel, slot, scales, offsets)   for codes that round
//   dot(sum, cells, x)
//   kTileRows, kTileVectors, fused_vectors(rows)   the register tiles
// A few rows take their cells straight from the packed codes. More share a buffer of decoded ones.
namespace bitkiln::cpu::BITKILN_ISA {

// Far enough to cover the latency of memory, which the hardware alone does not across pages.
constexpr ptrdiff_t kPrefetchDistance = 8192;

// The formula at SpanProduct.
template <bool kHasOffsets>
BITKILN_INLINE void add_unit(F32 sum, UnitTerms terms, F32 scale, F32 offset, float* total) {
  if constexpr (kHasOffsets) sum = fnma(offset, splat(terms.sum), sum);
  store(total, fma(sum * terms.scale, scale, load<F32>(total)));
}

template <class Arithmetic>
constexpr bool kTakesOffsets = std::is_same_v<typename Arithmetic::Sum, I32>;

// With two *chains*, alternate cells have sums of their own.
template <class Arithmetic, int kRows, int kVectors, int kChains = 1>
struct Tile {
  static constexpr int kDepth = Arithmetic::kDepth;
  static constexpr int kBatch = Arithmetic::kBatch;
  static constexpr ptrdiff_t kRowCells = kSpan / kDepth;

  typename Arithmetic::Sum sums[kChains * kRows][kVectors];

  BITKILN_INLINE void clear() {
    BITKILN_UNROLL
    for (int r = 0; r < kChains * kRows; ++r) {
      BITKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = typename Arithmetic::Sum{};
    }
  }

  // Adds the products of kCells cells of each row with source.at(vector, cell).
  template <int kCells, class Source>
  BITKILN_INLINE void accumulate(const Source& source, const uint32_t* x) {
    BITKILN_UNROLL
    for (int cell = 0; cell < kCells; cell += kBatch) {
      U32 weights[kVectors][kBatch];
      BITKILN_UNROLL
      for (int i = 0; i < kVectors * kBatch; ++i) {
        weights[i / kBatch][i % kBatch] = source.at(i / kBatch, cell + i % kBatch);
      }
      BITKILN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        BITKILN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          auto& sum = sums[cell / kBatch % kChains * kRows + r][v];
          sum = Arithmetic::dot(sum, weights[v], x + r * kRowCells + cell);
        }
      }
    }
  }

  // The same sums for a source that decodes four cells at once, and so leaves registers for only
  // one vector's.
  template <int kCells, class Source>
  BITKILN_INLINE void accumulate_by_quads(const Source& source, const uint32_t* x) {
    static_assert(kBatch == 1 && kChains == 1);
    BITKILN_UNROLL
    for (int first = 0; first < kCells; first += 4) {
      BITKILN_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) {
        const U32 weights = source.at(i / 4, first + i % 4);
        BITKILN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          auto sum = Arithmetic::dot(sums[r][i / 4], &weights, x + r * kRowCells + first + i % 4);
          obscure(sum);  // or else the compiler decodes first
          sums[r][i / 4] = sum;
        }
      }
    }
  }

  template <bool kHasOffsets>
  BITKILN_INLINE void add_to(float* totals, const UnitTerms* terms, const float* scales,
                             const float* offsets) const {
    BITKILN_UNROLL
    for (int r = 0; r < kRows; ++r, totals += kPanel, terms += kSpanUnits) {
      const UnitTerms own = *terms;
      BITKILN_UNROLL
      for (int v = 0, c = 0; v < kVectors; ++v, c += kLanes) {
        auto sum = sums[r][v];
        if constexpr (kChains == 2) sum += sums[kRows + r][v];
        add_unit<kHasOffsets>(to_float(sum), own, load<F32>(scales + c),
                              kHasOffsets ? load<F32>(offsets + c) : F32{}, totals + c);
      }
    }
  }

  BITKILN_INLINE void end_unit(const SpanProduct& product, int row, int channel, int unit) const {
    float* totals = product.sums + ptrdiff_t{row} * kPanel + channel;
    const UnitTerms* terms = product.terms + ptrdiff_t{row} * kSpanUnits + unit;
    const int entry = unit * kPanel + channel;
    if (kTakesOffsets<Arithmetic> && product.offsets != nullptr) {
      add_to<true>(totals, terms, product.scales + entry, product.offsets + entry);
    } else {
      add_to<false>(totals, terms, product.scales + entry, nullptr);
    }
  }
};

// The same pointer, which the compiler takes for another one for each `version`.
template <class T>
BITKILN_INLINE T* unrelated(T* pointer, int version) {
  asm("" : "+r"(pointer) : "g"(version));
  return pointer;
}

// The cells of one chunk, which starts kFirstSlot slots into the decoder's period.
template <class Arithmetic, class Codes, int kFirstSlot>
struct PackedChunk {
  const std::byte* period;
  const float* inner_scales;
  const float* inner_offsets;
  const CodeValueTable* table;

  BITKILN_INLINE U32 at(int vector, int cell) const {
    const int channel = vector * kLanes;
    const int slot = kFirstSlot + cell * Arithmetic::kDepth;
    if constexpr (Codes::kRounds) {
      return Arithmetic::template rounded_cell<Codes>(period, channel, slot, inner_scales + channel,
                                                      inner_offsets + channel);
    } else if constexpr (Codes::kSubtracts) {
      // Each quad loads its operands anew. Keeping them would push sums out of AVX2's registers.
      // Quads of 8 bits share no word, and were timed faster without this.
      const int quad = Codes::kBits == 8 ? 0 : slot / 4;
      return Arithmetic::template cell<Codes>(unrelated(period, quad), channel, slot,
                                              load<U32>(unrelated(inner_offsets, quad) + channel));
    } else if constexpr (Codes::kTakesTable) {
      return Arithmetic::template cell<Codes>(period, channel, slot, table);
    } else {
      return Arithmetic::template cell<Codes>(period, channel, slot);
    }
  }
};

// Calls visit(chunk) for the chunk at `slot`, with its vector 0 at `channel`.
template <class Arithmetic, class Codes, class Visit>
BITKILN_INLINE void with_chunk(const SpanProduct& product, int channel, unsigned slot,
                               const Visit& visit) {
  constexpr size_t kPeriodBytes = Codes::kPeriod * kPanel * Codes::kBits / 8;
  const std::byte* period = product.codes + slot / Codes::kPeriod * kPeriodBytes +
                            ptrdiff_t{channel} * Codes::kChannelBytes;
  const unsigned entry = (slot >> __builtin_ctz(product.unit)) * kPanel + channel;
  const float* scales = product.inner_scales + entry;
  const float* offsets = product.inner_offsets + entry;
  if constexpr (Codes::kPeriod > kChunk) {
    if (slot % Codes::kPeriod != 0)
      return visit(PackedChunk<Arithmetic, Codes, kChunk>{period, scales, offsets, product.table});
  }
  visit(PackedChunk<Arithmetic, Codes, 0>{period, scales, offsets, product.table});
}

template <class Arithmetic, class Codes, int kRows, int kChains = 1>
void multiply_fused(const SpanProduct& product) {
  constexpr int kVectors = Arithmetic::fused_vectors(kRows);
  constexpr int kChunkBytes = kChunk * kVectors * kLanes * Codes::kBits / 8;
  const std::byte* ahead = product.codes + kPrefetchDistance;
  for (int channel = 0; channel < kPanel; channel += kVectors * kLanes) {
    for (int unit = 0, slot = 0; slot < product.slots; ++unit) {
      Tile<Arithmetic, kRows, kVectors, kChains> tile;
      tile.clear();
      const int end = slot + product.unit;
      do {
        prefetch_lines<kChunkBytes>(ahead, product.streams_into_l2);
        ahead += kChunkBytes;
        const uint32_t* x = product.x + static_cast<unsigned>(slot) / Arithmetic::kDepth;
        with_chunk<Arithmetic, Codes>(
            product, channel, slot, [&](const auto& chunk) __attribute__((always_inline)) {
              if constexpr (requires { requires Codes::kDecodesWholeQuads; }) {
                tile.template accumulate_by_quads<kChunk>(chunk, x);
              } else {
                tile.template accumulate<kChunk / Arithmetic::kDepth>(chunk, x);
              }
            });
      } while ((slot += kChunk) < end);
      tile.end_unit(product, 0, channel, unit);
    }
  }
}

// A span's cells for the channels of one tile: half of a small first-level cache at most.
template <class Arithmetic>
using Decoded = U32[kSpan / Arithmetic::kDepth][Arithmetic::kTileVectors];

template <class Arithmetic, class Codes>
void decode(const SpanProduct& shared, int channel, Decoded<Arithmetic>& decoded) {
  const SpanProduct product = shared;  // which the stores below cannot alias
  for (int slot = 0; slot < product.slots; slot += kChunk) {
    for (int v = 0; v < Arithmetic::kTileVectors; ++v) {
      auto* cells = decoded + slot / Arithmetic::kDepth;
      with_chunk<Arithmetic, Codes>(
          product, channel + v * kLanes,
          slot, [&](const auto& chunk) __attribute__((always_inline)) {
            U32 values[kChunk / Arithmetic::kDepth];
            BITKILN_UNROLL
            for (int i = 0; i < kChunk / Arithmetic::kDepth; ++i) values[i] = chunk.at(0, i);
            BITKILN_UNROLL
            for (int i = 0; i < kChunk / Arithmetic::kDepth; ++i) cells[i][v] = values[i];
          });
    }
  }
}

template <class Arithmetic>
using Decoder = void (*)(const SpanProduct& product, int channel, Decoded<Arithmetic>& decoded);

}  // namespace bitkiln::cpu::BITKILN_ISA
