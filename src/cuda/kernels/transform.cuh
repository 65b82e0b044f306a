#pragma once

#include "cuda/kernels/real_array.cuh"
#include "cuda/kernels/row_context.cuh"

// The transforms of a row of x or y, in fp32. The generated source defines kSteps, and kOuterSigns
// with a set bit for each −1 of the Hadamard transform's outer matrix.
namespace bitkiln::cuda {

constexpr int kThreads = kSteps.threads;
constexpr int kSpan = kSteps.span;
constexpr int kPasses = pieces(kSpan, kThreads);
constexpr int kSylvester = kSteps.hadamard_block / kSteps.hadamard_outer;
constexpr int kInWarp = kSylvester < kLanes ? kSylvester : kLanes;

struct Span {
  const TransformArguments& call;
  RowOrigin origin;
  int first;  // column
  float* values;

  BITKILN_INLINE float input(int index) const {
    const int column = first + index;
    if (index >= kSpan || column >= call.inputs) return 0;
    const float value =
        load_real(call.input, kSteps.input,
                  (call.is_last ? origin.route : origin.x_row) * call.input_stride + column);
    return call.input_scales != nullptr ? value * __ldg(origin.table(call.input_scales) + column)
                                        : value;
  }

  BITKILN_INLINE float mixed(int index) const {
    return kSteps.mixes() ? values[index] : input(index);
  }
};

// The shortest butterflies stay within a warp, and are done on the way in.
BITKILN_INLINE void load_span(const Span& span) {
  const float norm = kSteps.hadamard_block > 1 ? 1 / sqrtf(kSteps.hadamard_block) : 1;
  constexpr int kAtOnce = kPasses < 8 ? kPasses : 8;
  BITKILN_ROLLED
  for (int base = threadIdx.x; base < kPasses * kThreads; base += kAtOnce * kThreads) {
    float values[kAtOnce];
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) values[i] = span.input(base + i * kThreads) * norm;
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      BITKILN_UNROLL
      for (int stride = 1; stride < kInWarp; stride *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, values[i], stride);
        values[i] = other + ((threadIdx.x & stride) != 0 ? -values[i] : values[i]);
      }
      if (base + i * kThreads < kSpan) span.values[base + i * kThreads] = values[i];
    }
  }
  __syncthreads();
}

template <int kStride>
BITKILN_INLINE void long_butterflies(float* values) {
  if constexpr (kStride < kSylvester) {
    constexpr int kRadix = kSylvester / kStride < 16 ? kSylvester / kStride : 16;
    BITKILN_ROLLED
    for (int item = threadIdx.x; item < kSpan / kRadix; item += kThreads) {
      float* column = values + item / kStride * kStride * kRadix + item % kStride;
      float own[kRadix];
      BITKILN_UNROLL
      for (int i = 0; i < kRadix; ++i) own[i] = column[i * kStride];
      BITKILN_UNROLL
      for (int half = 1; half < kRadix; half *= 2) {
        BITKILN_UNROLL
        for (int i = 0; i < kRadix; ++i) {
          if ((i & half) != 0) continue;
          const float difference = own[i] - own[i + half];
          own[i] += own[i + half];
          own[i + half] = difference;
        }
      }
      BITKILN_UNROLL
      for (int i = 0; i < kRadix; ++i) column[i * kStride] = own[i];
    }
    __syncthreads();
    long_butterflies<kStride * kRadix>(values);
  }
}

// A thread takes four rows of the outer matrix, so that each value it reads serves four sums.
BITKILN_INLINE void outer_product(float* values) {
  constexpr int kOrder = kSteps.hadamard_outer;
  if constexpr (kOrder > 1) {
    constexpr int kItems = kSpan / 4;
    constexpr int kRounds = pieces(kItems, kThreads);
    const auto first_of = [](int item) {
      return item / kSylvester * 4 * kSylvester + item % kSylvester;
    };
    float sums[kRounds][4] = {};
    BITKILN_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int item = min(round * kThreads + static_cast<int>(threadIdx.x), kItems - 1);
      const int first = first_of(item);
      const int row = first / kSylvester % kOrder;
      const float* column = values + first - row * kSylvester;
      BITKILN_ROLLED
      for (int c = 0; c < kOrder; c += 4) {
        const u32 signs = kOuterSigns[(row * kOrder + c * 4) / 16];
        BITKILN_UNROLL
        for (int i = 0; i < 16; ++i) {
          const float value = column[(c + i / 4) * kSylvester];
          sums[round][i % 4] += (signs >> i & 1) != 0 ? -value : value;
        }
      }
    }
    __syncthreads();
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kRounds; ++i) {
      const int item = i / 4 * kThreads + threadIdx.x;
      if (item < kItems) values[first_of(item) + i % 4 * kSylvester] = sums[i / 4][i % 4];
    }
    __syncthreads();
  }
}

BITKILN_INLINE void rotate_pairs(const Span& span) {
  if constexpr (kSteps.rotation_rounds > 0) {
    const TransformArguments& call = span.call;
    const int pairs = min(kSpan, call.columns - span.first) / 2;
    for (int round = 0; round < kSteps.rotation_rounds; ++round) {
      const i64 table = (i64{round} * call.columns + span.first) / 2;
      for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
        const short2 members =
            __ldg(reinterpret_cast<const short2*>(span.origin.table(call.pairs)) + table + pair);
        const float2 turn =
            __ldg(reinterpret_cast<const float2*>(span.origin.table(call.cos_sin)) + table + pair);
        float* group = span.values + 2 * pair / kSteps.rotation_group * kSteps.rotation_group;
        const float a = group[members.x];
        const float b = group[members.y];
        group[members.x] = a * turn.x + b * turn.y;
        group[members.y] = b * turn.x - a * turn.y;
      }
      __syncthreads();
    }
  }
}

// So that the rounds do not wait for DRAM one after another.
BITKILN_INLINE void prefetch_rotations(const TransformArguments& call) {
  const int column = blockIdx.x * kSpan + 2 * threadIdx.x;
  for (int round = 0; round < kSteps.rotation_rounds && column < call.columns; ++round) {
    prefetch_line(call.pairs + i64{round} * call.columns + column);
    prefetch_line(call.cos_sin + i64{round} * call.columns + column);
  }
}

BITKILN_INLINE float rounded_to_half(float value) {
  return float_of_half<Real::kF16>(pair_of<Real::kF16>(value, value), 0);
}

// f16(max|x| / 127). As integers, magnitudes keep their order and NaN is the largest.
BITKILN_INLINE float int8_step(const Span& span) {
  __shared__ u32 warp_maxima[kLanes];
  u32 largest = 0;
  _Pragma("unroll 8") for (int pass = 0; pass < kPasses; ++pass) {
    const int index = pass * kThreads + threadIdx.x;
    if (index < kSpan) largest = max(largest, __float_as_uint(span.mixed(index)) & 0x7FFFFFFF);
  }
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_index() == 0) warp_maxima[threadIdx.x / kLanes] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kAllLanes, warp_maxima[lane_index() % (kThreads / kLanes)]);
  return rounded_to_half(rounded_to_half(float_from_bits(largest)) / 127);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    bitkiln_transform(const __grid_constant__ TransformArguments call) {
  extern __shared__ float values[];
  look_ahead(call.lookahead);
  if (blockIdx.x * kSteps.span_outputs >= call.outputs) return;
  prefetch_rotations(call);
  follow_previous_kernel(call.overlaps);
  const RowOrigin origin = origin_of(call.routing, blockIdx.y);
  if (origin.expert < 0) return fill_unrouted(call.routing, origin);
  const Span span{call, origin, static_cast<int>(blockIdx.x) * kSpan, values};
  if constexpr (kSteps.mixes()) {
    load_span(span);
    long_butterflies<kLanes>(values);
    outer_product(values);
    rotate_pairs(span);
  }
  float step = 0;
  if constexpr (kSteps.rounds_to_int8) step = int8_step(span);

  _Pragma("unroll 8") for (int pass = 0; pass < pieces(kSteps.span_outputs, kThreads); ++pass) {
    const int index = pass * kThreads + threadIdx.x;
    const int place = span.first + index;
    if (index >= kSteps.span_outputs || place >= call.outputs) continue;
    const u32 source = call.sources != nullptr ? __ldg(origin.table(call.sources) + place) : index;
    float value = source < kSpan ? span.mixed(source) : 0;
    if constexpr (kSteps.rounds_to_int8) {
      value = step == 0 ? 0 : fminf(fmaxf(rintf(rounded_to_half(value) / step), -128), 127) * step;
    }
    if (call.output_scales != nullptr) value *= __ldg(origin.table(call.output_scales) + place);
    if (call.bias != nullptr)
      value += load_real(call.bias, call.bias_type, i64{origin.expert} * call.outputs + place);
    store_real<kSteps.output>(
        call.output, (call.is_last ? origin.route : blockIdx.y) * call.output_stride + place,
        value);
  }
}

}  // namespace bitkiln::cuda
