#pragma once

#include "cpu/simd/tile.hpp"

// Many rows: decodes a span once, and passes tiles of rows over it in vector registers.
namespace bitkiln::cpu::BITKILN_ISA {

template <int kVectors>
struct DecodedCells {
  const U32 (*cells)[kVectors];

  BITKILN_INLINE U32 at(int vector, int cell) const { return cells[cell][vector]; }
};

// Asks for the next span's codes at an even pace while this one is multiplied.
struct Lookahead {
  const std::byte* next;
  ptrdiff_t step;  // for each chunk of a tile, kLookaheadLines times
};
constexpr int kLookaheadLines = 4;

template <class Arithmetic, int kRows>
[[gnu::noinline]] void multiply_tile(const SpanProduct& product, const Decoded<Arithmetic>& decoded,
                                     int row, int channel, Lookahead& lookahead) {
  constexpr int kDepth = Arithmetic::kDepth;
  // A step of few products would spend a twentieth of its time on the loop.
  constexpr int kCells = kRegisters == 16 ? kChunk / kDepth : 4;
  using Block = Tile<Arithmetic, kRows, Arithmetic::kTileVectors>;
  const uint32_t* x = product.x + row * Block::kRowCells;
  const uint32_t* next_rows = x + kRows * Block::kRowCells;
  const std::byte* ahead = lookahead.next;
  const ptrdiff_t step = lookahead.step;
  for (int unit = 0, cell = 0; cell < product.slots / kDepth; ++unit) {
    Block tile;
    tile.clear();
    const int end = cell + product.unit / kDepth;
    do {
      BITKILN_UNROLL
      for (int i = 0; i < kLookaheadLines * kCells * kDepth / kChunk; ++i, ahead += step) {
        prefetch_to_l2(ahead);
      }
      BITKILN_UNROLL
      for (int i = 0; i < kRows * kCells; i += kCacheLine / 4) prefetch(next_rows + i);
      next_rows += ptrdiff_t{kRows} * kCells;
      tile.template accumulate<kCells>(DecodedCells<Arithmetic::kTileVectors>{decoded + cell},
                                       x + cell);
    } while ((cell += kCells) < end);
    tile.end_unit(product, row, channel, unit);
  }
  lookahead.next = ahead;
}

template <class Arithmetic, int kRows = Arithmetic::kTileRows>
BITKILN_INLINE void multiply_rows(int rows, const SpanProduct& product,
                                  const Decoded<Arithmetic>& decoded, int row, int channel,
                                  Lookahead& lookahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return multiply_rows<Arithmetic, kRows - 1>(rows, product, decoded, row, channel, lookahead);
    }
  }
  multiply_tile<Arithmetic, kRows>(product, decoded, row, channel, lookahead);
}

template <class Arithmetic>
[[gnu::noinline]] void multiply_buffered(const SpanProduct& product, Decoder<Arithmetic> decoder) {
  constexpr int kWidth = Arithmetic::kTileVectors * kLanes;
  // Tiles of nearly equal height, as a very low one would wait on its own sums.
  const int tiles = (product.rows + Arithmetic::kTileRows - 1) / Arithmetic::kTileRows;
  const int height = product.rows / tiles;
  const int taller = product.rows % tiles;
  const int lines = tiles * kLookaheadLines;
  Lookahead lookahead{product.codes + ptrdiff_t{product.slots} * product.bits * kPanel / 8,
                      (kChunk * kWidth * product.bits / 8 + lines - 1) / lines};
  Decoded<Arithmetic> decoded;
  for (int channel = 0; channel < kPanel; channel += kWidth) {
    decoder(product, channel, decoded);
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = height + (tile < taller ? 1 : 0);
      multiply_rows<Arithmetic>(rows, product, decoded, row, channel, lookahead);
      row += rows;
    }
  }
}

template <class Arithmetic>
int64_t spin(int64_t rounds) {
  // Enough independent sums to hide the latency, in the registers that the operands leave.
  constexpr int kSums = kRegisters * 3 / 4 - 2 * Arithmetic::kBatch + 2;
  static constexpr uint32_t kCells[] = {0x3F803F80, 0x3F813F81, 0x3F823F82, 0x3F833F83};
  typename Arithmetic::Sum sums[kSums] = {};
  U32 cells[Arithmetic::kBatch] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    BITKILN_UNROLL
    for (auto& sum : sums) {
      BITKILN_UNROLL
      for (U32& cell : cells) obscure(cell);
      auto next = Arithmetic::dot(sum, cells, kCells);
      obscure(next);
      sum = next;
    }
  }
  return rounds * kSums * Arithmetic::kBatch * Arithmetic::kDepth * kLanes;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
