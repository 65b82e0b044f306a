#pragma once

#include "cuda/kernels/transforms/rotation_tile.cuh"

// The gradients of rotate.cuh. It makes a tile of y again, then turns it back together with its
// gradient. Each sum over rows belongs to one thread, so its order is fixed.
namespace bitkiln::cuda {

constexpr int kTileRows = kRotation.most_tile_rows;
using Rows = Tile<kTileRows>;

BITKILN_INLINE float dot(const Rows::Share& a, const Rows::Share& b) {
  float sum = 0;
  BITKILN_UNROLL
  for (int i = 0; i < Rows::kLaneRows; ++i) sum = fmaf(a.of[i], b.of[i], sum);
  return sum;
}

// One of the thread block's sums in global memory, to which the lanes of a column add together.
class RunningSum {
 public:
  BITKILN_INLINE RunningSum(float* address, bool exists, bool is_first)
      : address_(exists && threadIdx.x % Rows::kColumnLanes == 0 ? address : nullptr),
        before_(address_ != nullptr && !is_first ? *address : 0) {}

  BITKILN_INLINE void add(float value) const {
    BITKILN_UNROLL
    for (int lanes = 1; lanes < Rows::kColumnLanes; lanes *= 2)
      value += __shfl_xor_sync(kAllLanes, value, lanes);
    if (address_ != nullptr) *address_ = before_ + value;
  }

 private:
  float* address_;
  float before_;
};

class Backward {
 public:
  BITKILN_INLINE Backward(const RotationGradientArguments& arguments, char* shared)
      : call_(arguments.forward),
        gradient_(arguments.gradient),
        values_(shared, call_),
        gradients_(shared + layout().tile_bytes, call_),
        turns_(shared, layout(), call_.pairs, call_.turns, call_.columns),
        start_(blockIdx.x * kStrip),
        columns_(min(kStrip, call_.columns - start_)),
        sums_(arguments.sums + blockIdx.y * arguments.part_stride) {}

  BITKILN_INLINE void run() const {
    if (__syncthreads_or(turns_.prepare())) return write_nan();
    const i64 first_row = i64{blockIdx.y} * kTileRows;
    BITKILN_ROLLED
    for (i64 row = first_row; row < call_.rows; row += i64{gridDim.y} * kTileRows) {
      fill<kRotation.input, kRotation.scaled>(values_, call_.input, row);
      fill<kRotation.gradient, false>(gradients_, gradient_, row);
      turns_.apply(values_);
      BITKILN_ROLLED
      for (int round = kRounds - 1; round >= 0; --round) turn_back(round, row == first_row);
      __syncthreads();
      if constexpr (kRotation.scaled) add_to_scale_sums(row, row == first_row);
      gradients_.write<kRotation.scaled>(row);
    }
  }

 private:
  static constexpr RotationLayout layout() { return {kRotation, kTileRows, true}; }

  BITKILN_INLINE float* angle_sums(int round) const {
    return sums_ + (i64{round} * call_.columns + start_) / 2;
  }
  BITKILN_INLINE float* scale_sums() const {
    return sums_ + i64{kRounds} * call_.columns / 2 + start_;
  }

  template <Real kType, bool kScales>
  BITKILN_INLINE void fill(const Rows& tile, const void* array, i64 row) const {
    for (int patch = threadIdx.x; patch < Rows::kPatches; patch += kThreads) {
      tile.put<kScales>(patch, tile.fetch<kType>(array, row, patch),
                        kScales ? tile.fetch_scales(call_.input_scales, patch) : Rows::Scales{});
    }
  }

  BITKILN_INLINE void turn_back(int round, bool is_first_tile) const {
    Rows::share_out<kPairs>([&](int pair, bool inside, bool is_first) {
      const RunningSum sum(angle_sums(round) + pair, inside && 2 * pair < columns_, is_first_tile);
      Turn turn = turns_.at(round, pair);
      turn.sin = -turn.sin;
      if (is_first) __syncthreads();
      float product = 0;
      if (inside) {
        Rows::Share value[2] = {values_.load(turn.first), values_.load(turn.second)};
        Rows::Share gradient[2] = {gradients_.load(turn.first), gradients_.load(turn.second)};
        product = dot(gradient[0], value[1]) - dot(gradient[1], value[0]);
        Rows::turn(turn, value[0], value[1]);
        Rows::turn(turn, gradient[0], gradient[1]);
        values_.store(turn.first, value[0]);
        values_.store(turn.second, value[1]);
        gradients_.store(turn.first, gradient[0]);
        gradients_.store(turn.second, gradient[1]);
      }
      sum.add(product);
    });
  }

  // x is read again, since a scale may be zero.
  BITKILN_INLINE void add_to_scale_sums(i64 row, bool is_first_tile) const {
    fill<kRotation.input, false>(values_, call_.input, row);
    __syncthreads();
    Rows::share_out<kStrip>([&](int column, bool inside, bool) {
      const RunningSum sum(scale_sums() + column, inside && column < columns_, is_first_tile);
      const u32 offset = Rows::offset_of(column);
      sum.add(dot(values_.load(offset), gradients_.load(offset)));
    });
    __syncthreads();
  }

  BITKILN_INLINE void write_nan() const {
    gradients_.write_nan();
    for (int i = threadIdx.x; i < columns_; i += kThreads) {
      for (int round = 0; round < kRounds && i < columns_ / 2; ++round)
        angle_sums(round)[i] = Rows::nan();
      if (kRotation.scaled) scale_sums()[i] = Rows::nan();
    }
  }

  const TransformArguments& call_;
  const void* gradient_;
  Rows values_;
  Rows gradients_;
  Turns<kTileRows> turns_;
  int start_;
  int columns_;
  float* sums_;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    bitkiln_rotate_backward(const __grid_constant__ RotationGradientArguments arguments) {
  extern __shared__ __align__(128) char shared[];
  Backward(arguments, shared).run();
}

}  // namespace bitkiln::cuda
