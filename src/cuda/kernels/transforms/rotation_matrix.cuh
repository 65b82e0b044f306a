#pragma once

#include "cuda/kernels/transforms/rotation_tile.cuh"

// Shared memory limits the rotation of many rows, each round being a trip through it. So only the
// identity is scaled and turned, and the tensor cores multiply the rows by the result. Each of its
// entries is the sum of two numbers of x's type, which hold 16 or 22 bits of it.
namespace bitkiln::cuda {

// A template, so that only a strip of kMatrixSide columns need compile it.
template <int kSide>
class RotationMatrix {
 public:
  BITKILN_INLINE RotationMatrix(const TransformArguments& call, char* shared)
      : call_(call), shared_(shared), tile_(shared, call), start_(blockIdx.x * kSide) {}

  // Warps take their rows independently. No GPU holds 2^32 rows of a strip.
  BITKILN_INLINE void rotate_rows() {
    const u32 step = gridDim.y * kRotation.matrix_rows();
    u32 row = blockIdx.y * kRotation.matrix_rows() + threadIdx.x / kLanes * kMatrixWarpRows;
    prefetch(row);
    if (!make()) return tile_.write_nan();
    BITKILN_ROLLED
    for (; row < call_.rows; row += step) {
      prefetch(row + step);
      multiply(row + lane_index() / 4);
    }
  }

 private:
  using Columns = Tile<kSide>;
  using Piece = typename Columns::Piece;

  static constexpr Real kType = kRotation.input;
  static constexpr int kQuadColumns = 4 * kRun;  // that the four lanes of a row move at once
  static constexpr int kLaneRuns = kSide / kQuadColumns;
  static constexpr int kSteps = 2 * kLaneRuns;

  struct Operands {
    u32 of[kSteps][4];
  };

  struct IdentityPatch {
    float diagonal;

    BITKILN_INLINE float operator[](int i) const { return i / 4 == i % 4 ? diagonal : 0; }
  };

  BITKILN_INLINE int first_column() const { return start_ + lane_index() % 4 * kRun; }

  BITKILN_INLINE void prefetch(u32 first_row) const {
    const u32 row = first_row + lane_index() / 2;
    const int column = start_ + lane_index() % 2 * kSide / 2;
    if (row < call_.rows && column < call_.inputs)
      prefetch_to_l2(address_of(call_.input, kType, row * call_.input_stride + column));
  }

  // The power of two that brings the largest scale to the top of fp16's range. A warp has them all.
  BITKILN_INLINE static float normalizer_of(const typename Columns::Scales& scales) {
    if (kType != Real::kF16 || !kRotation.scaled) return 1;
    u32 largest = __float_as_uint(0x1p-100F);
    BITKILN_UNROLL
    for (int i = 0; i < kPatchColumns; ++i)
      largest = max(largest, __float_as_uint(scales[i]) & 0x7F800000);
    return 0x1p14F / float_from_bits(__reduce_max_sync(kAllLanes, largest));
  }

  // False if the pairs are wrong. Afterwards a piece has two pairs of high parts, then their rests.
  BITKILN_INLINE bool make() {
    const Turns<kSide> turns(shared_, RotationLayout(kRotation, kSide, false), call_.pairs,
                             call_.turns, call_.columns);
    const auto scales = tile_.fetch_scales(call_.input_scales, lane_index());
    const bool is_wrong = turns.prepare();
    const float normalizer = normalizer_of(scales);
    factor_ = 1 / normalizer;
    for (int patch = threadIdx.x; patch < Columns::kPatches; patch += kThreads) {
      const IdentityPatch identity{patch / kLanes == lane_index() ? normalizer : 0};
      tile_.template put<kRotation.scaled>(patch, identity, scales);
    }
    turns.apply(tile_);
    if (__syncthreads_or(is_wrong)) return false;
    for (int i = threadIdx.x; i < kSide * kSide / 4; i += kThreads) {
      Piece& piece = reinterpret_cast<Piece*>(shared_)[i];
      piece = split(piece);
    }
    __syncthreads();
    return true;
  }

  BITKILN_INLINE static Piece split(Piece whole) {
    Piece parts;
    BITKILN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float* values = whole.of + 2 * i;
      const u32 high = pair_of<kType>(values[0], values[1]);
      parts.of[i] = float_from_bits(high);
      parts.of[2 + i] = float_from_bits(pair_of<kType>(values[0] - float_of_half<kType>(high, 0),
                                                       values[1] - float_of_half<kType>(high, 1)));
    }
    return parts;
  }

  // A step takes half a run from each of the lane's rows.
  BITKILN_INLINE Operands fetch(u32 row) const {
    StoredRuns<kType, kRun, kLaneRuns> stored[2];
    BITKILN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int entries = row + 8 * i < call_.rows ? call_.inputs - first_column() : 0;
      stored[i] = load_runs<kType, kRun, kLaneRuns>(
          call_.input, (row + 8 * i) * call_.input_stride + first_column(), kQuadColumns,
          call_.whole_inputs, [&](int run) { return entries - run * kQuadColumns; });
    }
    // An operand's registers are neighbours. ptxas would gather plain copies anew for each product.
    const u32 unknown_zero = call_.tile_rows - kSide;
    Operands x;
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i)
      x.of[i / 4][i % 4] = stored[i % 2].runs[i / 8].words[i / 2 % 4] ^ unknown_zero;
    return x;
  }

  // The lane has the rows `row` and `row` + 8. The matrix's rows and columns are dealt to the
  // tensor cores in the order that makes a lane's inputs, and its results, runs.
  BITKILN_INLINE void multiply(u32 row) const {
    const Operands x = fetch(row);
    BITKILN_ROLLED
    for (int column = 0; column < kSide; column += kQuadColumns) {
      float sums[4][4] = {};
      BITKILN_UNROLL
      for (int step = 0; step < kSteps; ++step) add_products(x.of[step], step, column, sums);
      float values[2 * kRun];
      BITKILN_UNROLL
      for (int i = 0; i < 2 * kRun; ++i) values[i] = sums[i % 4][i / 4] * factor_;
      const int first = first_column() + column;
      store_runs<kRotation.output, kRun, 2>(
          call_.output, row * call_.output_stride + first, 8 * call_.output_stride,
          call_.whole_outputs,
          [&](int i) { return row + 8 * i < call_.rows ? call_.outputs - first : 0; }, values);
    }
  }

  BITKILN_INLINE void add_products(const u32 (&x)[4], int step, int column,
                                   float (&sums)[4][4]) const {
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Piece piece = tile_.piece(Columns::offset_of(column + lane_index() / 4 * 4 + i),
                                      step / 2 * 8 + lane_index() % 4 * 2 + step % 2);
      BITKILN_UNROLL
      for (int part = 0; part < 4; part += 2) {
        const u32 pairs[2] = {__float_as_uint(piece.of[part]), __float_as_uint(piece.of[part + 1])};
        warp_mma<kType>(sums[i], x, pairs);
      }
    }
  }

  const TransformArguments& call_;
  char* shared_;
  Columns tile_;
  int start_;
  float factor_;
};

}  // namespace bitkiln::cuda
