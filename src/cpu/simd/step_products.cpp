// The decoder's products with dense arrays: weights, keys, values and the delta rule's state.
#include "cpu/simd/functions.hpp"
#include "cpu/simd/pieces.hpp"
#include "cpu/simd/step_kernels.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

// A register tile has sums for this many rows of x and vectors of the matrix.
constexpr int kTileRows = kRegisters * 3 / 16;
constexpr int kTileVectors = 4;
constexpr int kTileColumns = kTileVectors * kLanes;

constexpr int64_t kPrefetchBytes = 4096;

template <DType kType>
struct Stored {
  static constexpr int64_t kSize = kType == DType::kF32 ? 4 : 2;

  BITKILN_INLINE static F32 read(const Piece& piece, const std::byte* array) {
    if constexpr (kType == DType::kF32) return piece.read<F32>(array);
    if constexpr (kType == DType::kF16) return from_half(piece.read<I16>(array));
    return from_bfloat(piece.read<I16>(array));
  }
};

// Calls body(Stored<dtype>{}).
template <class Body>
BITKILN_INLINE void with_type(DType dtype, const Body& body) {
  if (dtype == DType::kF32) return body(Stored<DType::kF32>{});
  if (dtype == DType::kF16) return body(Stored<DType::kF16>{});
  body(Stored<DType::kBF16>{});
}

// Calls body.operator()<rows>(), for `rows` from 1 to kRows.
template <int kRows = kTileRows, class Body>
BITKILN_INLINE void with_rows(int64_t rows, const Body& body) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return with_rows<kRows - 1>(rows, body);
  }
  body.template operator()<kRows>();
}

// Adds each lane to the one `distance`, 1 or 2, away. The lanes whose number has that bit take
// their sum from `high`, and the others from `low`.
BITKILN_INLINE F32 add_neighbours(F32 low, F32 high, uint32_t distance) {
  const auto is_high = (lane_numbers() & distance) != 0;
  const U32 swap = ((lane_numbers() & 3) ^ distance) * 0x04040404 + 0x03020100;
  return (is_high ? high : low) +
         as<F32>(shuffle(as<Bytes>(is_high ? low : high), as<Bytes>(swap)));
}

// Lane i, below 4, is the sum of the lanes of v[i].
BITKILN_INLINE F32 sums_of_lanes(const F32 (&v)[4]) {
  F32 sums = add_neighbours(add_neighbours(v[0], v[1], 1), add_neighbours(v[2], v[3], 1), 2);
  BITKILN_UNROLL
  for (int distance = 4; distance < kLanes; distance *= 2) sums += swap_lanes(sums, distance);
  return sums;
}

template <class Type, int kRows>
[[gnu::noinline]] void dot_rows(const DotProducts& shared, int64_t row, int64_t column,
                                int64_t end) {
  const DotProducts products = shared;  // which the stores below cannot alias
  const int64_t depth = products.depth;
  const int64_t tile_bytes = kTileVectors * depth * Type::kSize;
  const int64_t ahead = (kPrefetchBytes + tile_bytes - 1) / tile_bytes * tile_bytes;
  const float* x = products.x + row * depth;
  for (; column < end; column += kTileVectors) {
    const std::byte* weights[kTileVectors];
    BITKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      weights[v] = static_cast<const std::byte*>(products.matrix) +
                   min(column + v, end - 1) * depth * Type::kSize;
    }
    F32 sums[kRows][kTileVectors] = {};
    const std::byte* next = weights[0] + ahead;
    const auto add = [&](const Piece& piece) __attribute__((always_inline)) {
      prefetch_lines<kTileColumns * Type::kSize>(next, false);
      next += kTileColumns * Type::kSize;
      F32 entries[kRows];
      BITKILN_UNROLL
      for (int r = 0; r < kRows; ++r) entries[r] = piece.read<F32>(x + r * depth);
      BITKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const F32 weight = Type::read(piece, weights[v]);
        BITKILN_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = fma(weight, entries[r], sums[r][v]);
      }
    };
    // The odd entries go first, so that no sum is alive while they are copied.
    const int64_t whole = depth / kLanes * kLanes;
    if (whole < depth) add(Piece{whole, depth % kLanes});
    for (int64_t first = 0; first < whole; first += kLanes) add(Piece{first, kLanes});
    BITKILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F32 totals = sums_of_lanes(sums[r]);
      float* y = products.y + (row + r) * products.y_stride + column;
      BITKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        if (column + v < end) y[v] = totals[v];
      }
    }
  }
}

void dot_products(const DotProducts& products) {
  // A strip of the matrix stays in the first-level cache while all rows of x pass over it.
  constexpr int64_t kStripEntries = 4096;
  const int64_t strip = products.rows <= kTileRows
                            ? products.columns
                            : (kStripEntries / products.depth / kTileVectors + 1) * kTileVectors;
  with_type(products.dtype, [&]<class Type>(Type) {
    for (int64_t column = 0; column < products.columns; column += strip) {
      for (int64_t row = 0; row < products.rows; row += kTileRows) {
        with_rows(products.rows - row, [&]<int kRows>() {
          dot_rows<Type, kRows>(products, row, column, min(column + strip, products.columns));
        });
      }
    }
  });
}

// With one vector, the tile may be narrower than it.
template <class Type, int kRows, int kVectors>
[[gnu::noinline]] void sum_tile(const WeightedSums& task, int64_t row, int64_t column) {
  const int64_t columns = task.columns;
  const int64_t count = kVectors == 1 ? min<int64_t>(kLanes, columns - column) : kLanes;
  const auto piece = [=](int64_t v) { return Piece{column + v * kLanes, count}; };
  float* y = task.y + row * columns;
  F32 sums[kRows][kVectors];
  BITKILN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors;
    sums[r][i % kVectors] =
        task.adds ? piece(i % kVectors).template read<F32>(y + r * columns) : F32{};
  }
  const auto* matrix = static_cast<const std::byte*>(task.matrix);
  const float* x = task.x + row * task.x_row_stride;
  for (int64_t i = 0; i < task.depth; ++i) {
    F32 weights[kRows];
    BITKILN_UNROLL
    for (int r = 0; r < kRows; ++r) weights[r] = splat(x[r * task.x_row_stride]);
    BITKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // A constant count makes the copy one load.
      F32 entries = count == kLanes ? Type::read(Piece{piece(v).first, kLanes}, matrix)
                                    : Type::read(piece(v), matrix);
      obscure(entries);
      BITKILN_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = fma(weights[r], entries, sums[r][v]);
    }
    x += task.x_depth_stride;
    matrix += columns * Type::kSize;
  }
  BITKILN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    piece(i % kVectors).write(y + i / kVectors * columns, sums[i / kVectors][i % kVectors]);
  }
}

void weighted_sums(const WeightedSums& task) {
  with_type(task.dtype, [&]<class Type>(Type) {
    for (int64_t row = 0; row < task.rows; row += kTileRows) {
      with_rows(task.rows - row, [&]<int kRows>() {
        int64_t column = 0;
        for (; column + kTileColumns <= task.columns; column += kTileColumns) {
          sum_tile<Type, kRows, kTileVectors>(task, row, column);
        }
        for (; column < task.columns; column += kLanes) sum_tile<Type, kRows, 1>(task, row, column);
      });
    }
  });
}

void add_outer_product(float* matrix, int64_t rows, int64_t columns, float decay, const float* left,
                       const float* right) {
  for (int64_t row = 0; row < rows; ++row, matrix += columns) {
    for_pieces(columns, [=, factor = splat(left[row])](const Piece& piece) {
      piece.write(matrix, fma(factor, piece.read<F32>(right), piece.read<F32>(matrix) * decay));
    });
  }
}

void fold_softmax(const SoftmaxTile& shared) {
  const SoftmaxTile tile = shared;  // which the stores below cannot alias
  for (int query = 0; query < kTileColumns; query += kLanes) {
    const auto first = load<I32>(tile.first_keys + query);
    const auto last = load<I32>(tile.last_keys + query);
    const auto old_peak = load<F32>(tile.peaks + query);
    F32 peak = old_peak;
    float* const end = tile.scores + tile.keys * kTileColumns;
    I32 key{};
    for (float* scores = tile.scores + query; scores < end; scores += kTileColumns, key += 1) {
      const auto is_hidden = (key < first) | (key > last);
      const F32 score = is_hidden ? splat(-__builtin_inff()) : load<F32>(scores);
      store(scores, score);
      peak = max(score, peak);
    }
    const F32 rescale = exp(old_peak - peak);
    F32 total{};
    for (float* scores = tile.scores + query; scores < end; scores += kTileColumns) {
      const F32 weight = exp(load<F32>(scores) - peak);
      store(scores, weight);
      total += weight;
    }
    store(tile.peaks + query, peak);
    store(tile.totals + query, fma(load<F32>(tile.totals + query), rescale, total));
    for (int64_t i = 0; i < tile.head_dim; ++i) {
      float* outputs = tile.outputs + i * kTileColumns + query;
      store<F32>(outputs, load<F32>(outputs) * rescale);
    }
  }
}

}  // namespace

extern const ProductKernels kProductKernels{
    .dot_products = dot_products,
    .weighted_sums = weighted_sums,
    .add_outer_product = add_outer_product,
    .tile_queries = kTileColumns,
    .fold_softmax = fold_softmax,
};

}  // namespace bitkiln::cpu::BITKILN_ISA
