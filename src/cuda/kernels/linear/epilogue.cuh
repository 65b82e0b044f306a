#pragma once

#include "cuda/kernels/linear/accumulator.cuh"
#include "cuda/kernels/ops/activation.cuh"
#include "cuda/kernels/ptx/real_array.cuh"

// What a decoder fuses into a multiplication (see Epilogue). A *fragment* is a lane's four outputs
// of one strip: channels c and c + 8, each in rows r and r + 1.
namespace bitkiln::cuda {

static_assert(!(kEpilogue.scales_rows || kEpilogue.adds_residual) ||
              (kShape.rows <= kMostFusedRows && !kShape.routed));

// Turns the sums of squares that the previous kernel left into each row's factor, in shared memory.
// The math warps share the rows, and must meet at a barrier before any reads a factor.
BITKILN_INLINE void compute_row_factors(const MultiplyArguments& call, const Tile& tile, int warp) {
  constexpr int kRowsPerWarp = next_power_of_two(pieces(kShape.rows, kShape.math_warps()));
  constexpr int kRowLanes = kLanes / kRowsPerWarp;
  if (warp * kRowsPerWarp >= tile.rows) return;
  const NormFactorArguments& norm = call.epilogue.norm;
  const int row = warp * kRowsPerWarp + lane_index() / kRowLanes;
  const auto* squares =
      reinterpret_cast<const float4*>(norm.squares) + (tile.first_x_row + row) * (norm.strips / 4);
  const int count = row < tile.rows ? norm.strips / 4 : 0;
  await_previous_kernel_if_any();
  float sum = 0;
  constexpr int kAtOnce = kRowsPerWarp == 1 ? 2 : 4;
  BITKILN_ROLLED
  for (int first = lane_index() % kRowLanes; first < count; first += kAtOnce * kRowLanes) {
    float4 parts[kAtOnce] = {};
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kRowLanes < count) parts[i] = squares[first + i * kRowLanes];
    }
    BITKILN_UNROLL
    for (const float4& part : parts) sum += part.x + part.y + (part.z + part.w);
  }
  sum = warp_sum<kRowLanes>(sum);
  if (lane_index() % kRowLanes == 0 && row < kShape.rows) {
    store_shared(shared_base() + kShared.row_factors + 4 * row,
                 rsqrtf(sum / (norm.strips * kStripChannels) + norm.epsilon));
  }
}

BITKILN_INLINE void scale_rows(int group, float (&sums)[4]) {
  u32 factors[2];
  const int row = kShape.rows == 1 ? 0 : 8 * group + lane_index() % 4 * 2;
  load_shared<kShape.rows == 1 ? 4 : 8>(factors, shared_base() + kShared.row_factors + 4 * row);
  BITKILN_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] *= float_from_bits(factors[kShape.rows == 1 ? 0 : i % 2]);
}

// One fragment of the residual stream, with the next norm's weights.
class ResidualFragment {
 public:
  ResidualFragment() = default;

  // `strip` is counted within the tile.
  BITKILN_INLINE ResidualFragment(const MultiplyArguments& call, const Tile& tile, int strip,
                                  int group) {
    const ResidualArguments& residual = call.epilogue.residual;
    const int row = 8 * group + lane_index() % 4 * 2;
    const int channel = (tile.first_strip + strip) * kStripChannels + lane_index() / 4;
    rows_left_ = strip < tile.strips ? tile.rows - row : 0;
    index_ = (tile.first_row + row) * call.channels + channel;
    BITKILN_UNROLL
    for (int half = 0; half < 2; ++half) {
      gains_[half] = residual.norm_offset + load_weight(residual.norm_weight, residual.norm_type,
                                                        min(channel + 8 * half, call.channels - 1));
    }
  }

  BITKILN_INLINE void load(const MultiplyArguments& call) {
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) values_[i] = is_present(i) ? *address(call, i) : 0;
  }

  // Adds the outputs to the stream, and turns them into the next multiplication's x.
  BITKILN_INLINE void add(const MultiplyArguments& call, float (&outputs)[4]) const {
    const ResidualArguments& residual = call.epilogue.residual;
    float squares[2] = {};
    BITKILN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float sum = values_[i] + residual.scale * outputs[i];
      if (is_present(i)) *address(call, i) = sum;
      squares[i % 2] += sum * sum;
      outputs[i] = sum * gains_[i / 2];
    }
    BITKILN_UNROLL
    for (int row = 0; row < min(kShape.rows, 2); ++row) {
      BITKILN_UNROLL
      for (int distance = 4; distance < kLanes; distance *= 2)
        squares[row] += __shfl_xor_sync(kAllLanes, squares[row], distance);
      if (lane_index() < 4 && is_present(row))
        residual.squares[u32(index_ + row * call.channels) / kStripChannels] = squares[row];
    }
  }

 private:
  BITKILN_INLINE bool is_present(int i) const { return i % 2 < min(kShape.rows, rows_left_); }

  BITKILN_INLINE float* address(const MultiplyArguments& call, int i) const {
    return call.epilogue.residual.stream + index_ + i % 2 * call.channels + i / 2 * 8;
  }

  int rows_left_;
  int index_;
  float gains_[2];
  float values_[4];
};

// A fragment's two activations: for the strip's output lane / 4, in rows r and r + 1.
BITKILN_INLINE u32 activated_pair(const MultiplyArguments& call, float (&outputs)[4]) {
  const int lane = lane_index();
  if constexpr (kEpilogue.alternates) {
    // An even channel is a gate and the next is its up. Trading halves with that neighbour leaves
    // the even lane the strip's output c / 2, and the odd one output c / 2 + 4.
    const bool has_ups = lane / 4 % 2 != 0;
    BITKILN_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float received =
          __shfl_xor_sync(kAllLanes, has_ups ? outputs[row] : outputs[2 + row], 4);
      outputs[row] = has_ups ? received : outputs[row];
      outputs[2 + row] = has_ups ? outputs[2 + row] : received;
    }
  }
  constexpr Activation kKind = kEpilogue.activation;
  const ActivationArguments& settings = call.epilogue.activation;
  const u32 pair =
      pair_of<kOutput>(activated<kKind>(outputs[0], outputs[2], settings),
                       kShape.rows == 1 ? 0 : activated<kKind>(outputs[1], outputs[3], settings));
  if constexpr (!kEpilogue.alternates) return pair;
  return __shfl_sync(kAllLanes, pair, lane / 4 % 4 * 8 + lane / 16 * 4 + lane % 4);
}

}  // namespace bitkiln::cuda
