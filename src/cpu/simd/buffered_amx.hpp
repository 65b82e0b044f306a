#pragma once

#include "cpu/simd/tile.hpp"
#include "cpu/simd/vector_amx.hpp"

// buffered.hpp on AMX. Registers 0 to 3 hold sums, two *bands* of 16 rows by two vectors of
// channels; 4 and 5 hold the bands of x, and 6 and 7 the decoded cells. Whole bands are always
// read, and the sums of rows past the last are ignored.
namespace bitkiln::cpu::BITKILN_ISA {

static_assert(tiles::kRows <= kSpareRows);

// The cells of one instruction, which may not cross into the next unit.
template <class Arithmetic>
BITKILN_INLINE int cells_per_step(int unit) {
  return min(kLanes, unit / Arithmetic::kDepth);
}

template <class Arithmetic>
void claim_registers(int unit) {
  const int cells = cells_per_step<Arithmetic>(unit);
  tiles::Shapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.rows[tile] = tile < 6 ? tiles::kRows : cells;
    shapes.row_bytes[tile] = 4 * (tile == 4 || tile == 5 ? cells : kLanes);
  }
  tiles::configure(shapes);
}

inline void release_registers() { tiles::release(); }

// One unit's sums, which vector registers scale while the tiles work on the next unit's.
template <class Arithmetic>
struct PendingSums {
  using Row = Tile<Arithmetic, 1, 2>;

  Row (&rows)[2 * tiles::kRows];
  const Row* next = nullptr;
  int left = 0;
  float* totals = nullptr;
  const UnitTerms* terms = nullptr;
  F32 scales[2] = {};
  F32 offsets[2] = {};
  bool has_offsets = false;

  BITKILN_INLINE void take(const SpanProduct& product, int row, int count, int channel, int unit) {
    tiles::store<0>(&rows[0].sums[0][0], sizeof(Row));
    tiles::store<1>(&rows[0].sums[0][1], sizeof(Row));
    if (count > tiles::kRows) {
      tiles::store<2>(&rows[tiles::kRows].sums[0][0], sizeof(Row));
      tiles::store<3>(&rows[tiles::kRows].sums[0][1], sizeof(Row));
    }
    next = rows;
    left = count;
    totals = product.sums + ptrdiff_t{row} * kPanel + channel;
    terms = product.terms + ptrdiff_t{row} * kSpanUnits + unit;
    has_offsets = kTakesOffsets<Arithmetic> && product.offsets != nullptr;
    BITKILN_UNROLL
    for (int v = 0; v < 2; ++v) {
      const int entry = unit * kPanel + channel + v * kLanes;
      scales[v] = load<F32>(product.scales + entry);
      if (has_offsets) offsets[v] = load<F32>(product.offsets + entry);
    }
  }

  template <bool kHasOffsets>
  BITKILN_INLINE void add_rows(int count) {
    for (; count > 0; --count, ++next, totals += kPanel, terms += kSpanUnits) {
      BITKILN_UNROLL
      for (int v = 0; v < 2; ++v) {
        add_unit<kHasOffsets>(to_float(next->sums[0][v]), *terms, scales[v], offsets[v],
                              totals + v * kLanes);
      }
    }
  }

  BITKILN_INLINE void add(int most) {
    const int count = min(most, left);
    left -= count;
    has_offsets ? add_rows<true>(count) : add_rows<false>(count);
  }
};

template <class Arithmetic>
BITKILN_INLINE void multiply_step(const uint32_t* x, const U32* cells, bool two_bands) {
  constexpr int kDepth = Arithmetic::kDepth;
  constexpr int64_t kRowCells = kSpan / kDepth;
  tiles::load<4>(x, 4 * kRowCells);
  tiles::load<6>(cells, sizeof(Decoded<Arithmetic>) / kRowCells);
  tiles::dot<kDepth, 0, 4, 6>();
  tiles::load<7>(cells + 1, sizeof(Decoded<Arithmetic>) / kRowCells);
  tiles::dot<kDepth, 1, 4, 7>();
  if (!two_bands) return;
  tiles::load<5>(x + tiles::kRows * kRowCells, 4 * kRowCells);
  tiles::dot<kDepth, 2, 5, 6>();
  tiles::dot<kDepth, 3, 5, 7>();
}

// Prefetches a range in equal portions, rounded up to whole lines.
struct Lookahead {
  const std::byte* next;
  ptrdiff_t portion;

  BITKILN_INLINE void advance() {
    for (const std::byte* end = next + portion; next < end; next += kCacheLine)
      prefetch_to_l2(next);
  }
};

template <class Arithmetic>
[[gnu::noinline]] void multiply_buffered(const SpanProduct& shared, Decoder<Arithmetic> decoder) {
  static_assert(Arithmetic::kTileVectors * kLanes == kPanel);
  constexpr int kHeight = 2 * tiles::kRows;
  constexpr int kRowCells = kSpan / Arithmetic::kDepth;
  Decoded<Arithmetic> decoded;
  decoder(shared, 0, decoded);

  const SpanProduct product = shared;  // which the stores below cannot alias
  const int unit_cells = product.unit / Arithmetic::kDepth;
  const int span_cells = product.slots / Arithmetic::kDepth;
  const int step = cells_per_step<Arithmetic>(product.unit);
  const int rows_per_step = (min(product.rows, kHeight) * step + unit_cells - 1) / unit_cells;
  const int steps = 2 * span_cells / step;  // for each kHeight rows
  const int code_bytes = product.slots * product.bits * kPanel / 8;
  Lookahead codes{product.codes + code_bytes,
                  code_bytes / (steps * ((product.rows + kHeight - 1) / kHeight))};

  typename PendingSums<Arithmetic>::Row stored[kHeight];
  PendingSums<Arithmetic> pending{stored};
  for (int row = 0; row < product.rows; row += kHeight) {
    const int rows = min(kHeight, product.rows - row);
    const bool two_bands = rows > tiles::kRows;
    const uint32_t* x = product.x + ptrdiff_t{row} * kRowCells;
    Lookahead next_rows{reinterpret_cast<const std::byte*>(x + kHeight * kRowCells),
                        product.x_is_cold ? kHeight * kRowCells * 4 / steps : 0};
    for (int vector = 0; vector < Arithmetic::kTileVectors; vector += 2) {
      for (int unit = 0, cell = 0; cell < span_cells; ++unit) {
        tiles::clear<0>();
        tiles::clear<1>();
        if (two_bands) {
          tiles::clear<2>();
          tiles::clear<3>();
        }
        for (const int end = cell + unit_cells; cell < end; cell += step) {
          multiply_step<Arithmetic>(x + cell, &decoded[cell][vector], two_bands);
          codes.advance();
          next_rows.advance();
          pending.add(rows_per_step);
        }
        pending.take(product, row, rows, vector * kLanes, unit);
      }
    }
  }
  pending.add(kHeight);
}

template <class Arithmetic>
int64_t spin(int64_t rounds) {
  constexpr int kDepth = Arithmetic::kDepth;
  claim_registers<Arithmetic>(kSpan);
  for (int64_t round = 0; round < rounds; ++round) {
    tiles::dot<kDepth, 0, 4, 6>();
    tiles::dot<kDepth, 1, 4, 7>();
    tiles::dot<kDepth, 2, 5, 6>();
    tiles::dot<kDepth, 3, 5, 7>();
  }
  release_registers();
  return rounds * 4 * tiles::kRows * kLanes * kLanes * kDepth;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
