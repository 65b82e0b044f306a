#pragma once

#include "cuda/kernels/linear/row_context.cuh"
#include "cuda/kernels/transforms/givens.cuh"
#include "cuda/kernels/transforms/hadamard.cuh"
#include "cuda/kernels/transforms/runs.cuh"

// The transforms of a row of x or y, in fp32. The generated source defines kSteps and kOuterSigns.
// A thread takes a *set* of runs at a time. Unless the steps are staged in shared memory, it keeps
// them in registers from load to store.
namespace bitkiln::cuda {

constexpr int kThreads = kSteps.threads;
constexpr int kSpan = kSteps.span;
constexpr int kRuns = kSteps.runs;
constexpr bool kGathers = kSteps.gathered_slots > 0;

constexpr int kWarpRun = kLanes * kRun;
constexpr int kLoadStride = kSteps.loads_butterflies() ? kSylvester / kRuns : kWarpRun;

// Where nothing else follows them, long butterflies are left to the sets that are read back.
constexpr bool kEndsWithButterflies = kSteps.staged() && (kSteps.shared_strides_end() > kWarpRun) &&
                                      kOrder == 1 && kSteps.rotation_rounds == 0 && !kGathers;
constexpr int kSharedStridesEnd = kSteps.shared_strides_end() / (kEndsWithButterflies ? kRuns : 1);
constexpr int kMixedStride = !kSteps.staged()       ? kLoadStride
                             : kEndsWithButterflies ? kSharedStridesEnd
                                                    : kWarpRun;
constexpr bool kEndsWithOuter = kOrder > 1 && (kSylvester >= kRun) && kSteps.rotation_rounds == 0 &&
                                !kGathers && !kSteps.rounds_to_int8;

struct Values {
  alignas(16) float of[kRuns * kRun];
};

// Calls visit(first entry) for the thread's sets. A warp stays together, so some may be empty.
template <int kEntries, int kStride, bool kBackwards = false, class Visit>
BITKILN_INLINE void for_each_set(const Visit& visit) {
  constexpr int kSets = aligned(pieces(kEntries, kStride * kRuns) * kStride / kRun, kLanes);
  constexpr int kRounds = pieces(kSets, kThreads);
  BITKILN_ROLLED
  for (int round = 0; round < kRounds; ++round) {
    const int set = (kBackwards ? kRounds - 1 - round : round) * kThreads + threadIdx.x;
    if (kSets % kThreads == 0 || set < kSets) visit(first_of_set<kRun, kRuns, kStride>(set));
  }
}

// How many entries before `end` follow the start of each run.
struct Before {
  int end;
  int first;
  int stride;

  BITKILN_INLINE int operator()(int run) const { return end - first - run * stride; }
};

// One thread block's part of a row. Entries count from its start.
class Span {
 public:
  BITKILN_INLINE Span(const TransformArguments& call, const RowOrigin& origin, float* staged)
      : call_(call),
        origin_(origin),
        staged_(staged),
        start_(blockIdx.x * kSpan),
        inputs_(min(kSpan, call.inputs - start_)),
        outputs_(min(kSteps.span_outputs(), call.outputs - start_)),
        input_start_((call.is_last ? origin.route : origin.x_row) * call.input_stride + start_) {}

  BITKILN_INLINE void transform() const {
    if constexpr (kSteps.staged()) stage();
    if constexpr (!kEndsWithOuter) write();
  }

 private:
  template <int kCount>
  using Scales = StoredRuns<Real::kF32, kRun, kCount>;

  // With the butterflies that need no shared memory. The scales do not wait for the last kernel.
  BITKILN_INLINE Values load(int first) const {
    const Before present{inputs_, first, kLoadStride};
    Scales<kRuns> scales;
    if constexpr (kSteps.scales_input) {
      scales = load_runs<Real::kF32, kRun, kRuns>(origin_.table(call_.input_scales), start_ + first,
                                                  kLoadStride, call_.whole_inputs, present);
    }
    follow_previous_kernel(call_.overlaps);
    const auto stored = load_runs < kSteps.input, kRun, kRuns,
               kSteps.scales_input ||
                   kSteps.scales_output > (call_.input, input_start_ + first, kLoadStride,
                                           call_.whole_inputs, present);
    if (call_.rows_ahead > 0 && blockIdx.y + call_.rows_ahead < call_.rows) {
      BITKILN_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        if (present(run) > 0)
          prefetch_to_l2(address_of(
              call_.input, kSteps.input,
              input_start_ + call_.rows_ahead * call_.input_stride + first + run * kLoadStride));
      }
    }
    Values values;
    BITKILN_UNROLL
    for (int i = 0; i < kRuns * kRun; ++i) {
      values.of[i] = kSteps.scales_input ? stored[i] * scales[i] : stored[i];
      if constexpr (kSteps.normalises) values.of[i] *= call_.scale;
    }
    butterflies<1, (kSylvester < kRun ? kSylvester : kRun)>(values.of);
    if constexpr (kSteps.loads_butterflies()) butterflies<kRun, kRuns * kRun>(values.of);
    if constexpr (kSteps.shuffles())
      lane_butterflies<kSteps.shared_strides_end() / kRun>(values.of);
    return values;
  }

  // Calls move(four staged entries, four values) for each half of the set's runs.
  template <int kStride, class Move>
  BITKILN_INLINE void for_each_staged(int first, Values& values, const Move& move) const {
    const u32 place = swizzled(first);
    BITKILN_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i) {
      if (first + i / 2 * kStride >= kSpan) continue;
      move(*reinterpret_cast<float4*>(staged_ + further(place, i / 2 * kStride + i % 2 * 4)),
           reinterpret_cast<float4*>(values.of)[i]);
    }
  }

  BITKILN_INLINE void stage() const {
    const OuterProduct outer;
    if constexpr (kSteps.scales_output) {
      for (int i = threadIdx.x * kLanes; i < outputs_; i += kThreads * kLanes)
        prefetch_line(origin_.table(call_.output_scales) + start_ + i);
    }
    for_each_set<kSpan, kLoadStride>([&](int first) {
      Values values = load(first);
      for_each_staged<kLoadStride>(first, values,
                                   [](float4& staged, float4& own) { staged = own; });
    });
    __syncthreads();
    if constexpr (!kSteps.shuffles()) shared_butterflies<kRun, kSharedStridesEnd>(staged_);
    if constexpr (kOrder > 1) {
      outer.multiply(staged_, [&](OuterProduct::Results& results) { take_outer(results); });
      if constexpr (!kEndsWithOuter) __syncthreads();
    }
    rotate();
  }

  BITKILN_INLINE void take_outer(OuterProduct::Results& results) const {
    constexpr int kRows = OuterProduct::kLaneRows;
    const auto inside = [&](int row, int column) {
      return results.row + 8 * row < kOrder && results.column + column < OuterProduct::kColumns;
    };
    if constexpr (kEndsWithOuter) {
      const int first = OuterProduct::index_of(results.row, results.column);
      const Before before{outputs_, first, 8 * kSylvester};
      const auto present = [&](int row) { return inside(row, 0) ? before(row) : 0; };
      finish<kRows>(first, before.stride, present, results.values,
                    output_scales<kRows>(first, before.stride, present));
    } else {
      __syncthreads();  // the other warps that share these columns have read them
      BITKILN_UNROLL
      for (int i = 0; i < kRows * kRun; ++i) {
        const u32 index =
            OuterProduct::index_of(results.row + i / kRun * 8, results.column + i % kRun);
        if (inside(i / kRun, i % kRun)) staged_[swizzled(index)] = results.values[i];
      }
    }
  }

  // For layers that also have other steps. rotate.cuh is much faster.
  BITKILN_INLINE void rotate() const {
    constexpr int kGroup = kSteps.rotation_group;
    const int pairs = min(kSpan, call_.columns - start_) / 2;
    for (int round = 0; round < kSteps.rotation_rounds; ++round) {
      for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
        const Turn turn = read_turn<kGroup>(origin_.table(call_.pairs), origin_.table(call_.turns),
                                            (i64{round} * call_.columns + start_) / 2 + pair,
                                            2 * pair / kGroup * kGroup);
        turn.apply(staged_[swizzled(turn.first)], staged_[swizzled(turn.second)]);
      }
      __syncthreads();
    }
  }

  // After the Hadamard transform and the rotations.
  BITKILN_INLINE Values mixed(int first) const {
    if constexpr (kSteps.staged()) {
      Values values{};
      for_each_staged<kMixedStride>(first, values,
                                    [](float4& staged, float4& own) { own = staged; });
      if constexpr (kEndsWithButterflies) butterflies<kRun, kRuns * kRun>(values.of);
      return values;
    } else {
      return load(first);
    }
  }

  BITKILN_INLINE float mixed_entry(u32 index) const {
    if constexpr (kSteps.staged()) return index < kSpan ? staged_[swizzled(index)] : 0;
    if (index >= inputs_) return 0;
    const float value = load_real(call_.input, kSteps.input, input_start_ + index);
    if (!kSteps.scales_input) return value;
    return value * load_real(origin_.table(call_.input_scales), Real::kF32, index);
  }

  BITKILN_INLINE Values gathered(int first) const {
    const auto sources = load_runs<Real::kF32, kRun, kRuns>(
        origin_.table(call_.sources), first, kWarpRun, true, Before{outputs_, first, kWarpRun});
    follow_previous_kernel(call_.overlaps);
    Values values;
    BITKILN_UNROLL
    for (int i = 0; i < kRuns * kRun; ++i)
      values.of[i] = mixed_entry(sources.runs[i / kRun].words[i % kRun]);
    return values;
  }

  BITKILN_INLINE static void round_to_halves(Values& values) {
    if constexpr (kSteps.input != Real::kF16 || kSteps.scales_input || kSteps.staged() ||
                  kSteps.normalises) {
      BITKILN_UNROLL
      for (int i = 0; i < kRuns * kRun; ++i) values.of[i] = rounded_to_half(values.of[i]);
    }
  }

  BITKILN_INLINE static float rounded_to_half(float value) {
    return float_of_half<Real::kF16>(pair_of<Real::kF16>(value, value), 0);
  }

  // f16(max|x| / 127). As integers, magnitudes keep their order and NaN is the largest.
  BITKILN_INLINE float int8_step(Values& last_seen) const {
    __shared__ u32 warp_maxima[kLanes];
    u32 largest = 0;
    for_each_set<kSpan, kMixedStride, true>([&](int first) {
      last_seen = mixed(first);
      BITKILN_UNROLL
      for (int i = 0; i < kRuns * kRun; ++i)
        largest = max(largest, __float_as_uint(last_seen.of[i]) & 0x7FFFFFFF);
    });
    largest = __reduce_max_sync(kAllLanes, largest);
    if (lane_index() == 0) warp_maxima[threadIdx.x / kLanes] = largest;
    __syncthreads();
    largest = __reduce_max_sync(kAllLanes, warp_maxima[lane_index() % (kThreads / kLanes)]);
    return rounded_to_half(rounded_to_half(float_from_bits(largest)) / 127);
  }

  // One correction makes the quotient of two fp16 numbers exact wherever it is a tie.
  BITKILN_INLINE static void round_to_steps(Values& values, float step) {
    constexpr float kNoFraction = 0x1.8p23F;
    const float inverse = step == 0 ? 0 : 1 / step;
    round_to_halves(values);
    BITKILN_UNROLL
    for (int i = 0; i < kRuns * kRun; ++i) {
      const float guess = values.of[i] * inverse;
      const float quotient = fmaf(fmaf(-guess, step, values.of[i]), inverse, guess);
      values.of[i] = (fminf(fmaxf(quotient, -128), 127) + kNoFraction - kNoFraction) * step;
    }
  }

  BITKILN_INLINE void write() const {
    constexpr int kStride = kGathers ? kWarpRun : kMixedStride;
    Values values;
    float step = 0;
    if constexpr (kSteps.rounds_to_int8) step = int8_step(values);
    bool is_held = kSteps.rounds_to_int8 && !kGathers;
    for_each_set<kSteps.span_outputs(), kStride>([&](int first) {
      const Before present{outputs_, first, kStride};
      const Scales<kRuns> scales = output_scales<kRuns>(first, kStride, present);
      if (!is_held) values = kGathers ? gathered(first) : mixed(first);
      is_held = false;
      if constexpr (kSteps.rounds_to_int8) round_to_steps(values, fmaf(step, 0, step));  // ∞ → NaN
      finish<kRuns>(first, kStride, present, values.of, scales);
    });
  }

  template <int kCount, class Present>
  BITKILN_INLINE Scales<kCount> output_scales(int first, int stride, const Present& present) const {
    if (!kSteps.scales_output) return {};
    return load_runs<Real::kF32, kRun, kCount>(origin_.table(call_.output_scales), start_ + first,
                                               stride, call_.whole_outputs, present);
  }

  template <Real kType, int kCount, class Present>
  BITKILN_INLINE void add_bias(int first, int stride, const Present& present, float* values) const {
    if (call_.bias_type != kType) return;
    const auto bias = load_runs<kType, kRun, kCount>(
        call_.bias, i64{origin_.expert} * call_.outputs + start_ + first, stride,
        call_.whole_outputs, present);
    BITKILN_UNROLL
    for (int i = 0; i < kCount * kRun; ++i) values[i] += bias[i];
  }

  template <int kCount, class Present>
  BITKILN_INLINE void finish(int first, int stride, const Present& present,
                             float (&values)[kCount * kRun], const Scales<kCount>& scales) const {
    if constexpr (kSteps.scales_output) {
      BITKILN_UNROLL
      for (int i = 0; i < kCount * kRun; ++i) values[i] *= scales[i];
    }
    if constexpr (kSteps.adds_bias) {
      if (call_.bias != nullptr) {
        add_bias<Real::kF16, kCount>(first, stride, present, values);
        add_bias<Real::kBF16, kCount>(first, stride, present, values);
        add_bias<Real::kF32, kCount>(first, stride, present, values);
      }
    }
    const i64 row = call_.is_last ? origin_.route : blockIdx.y;
    store_runs<kSteps.output, kRun, kCount>(call_.output,
                                            row * call_.output_stride + start_ + first, stride,
                                            call_.whole_outputs, present, values);
  }

  const TransformArguments& call_;
  RowOrigin origin_;
  float* staged_;
  int start_;
  int inputs_;
  int outputs_;
  i64 input_start_;
};

// For an fp32 result, ptxas would spill to fit a second thread block on an SM. 0 leaves it free.
extern "C" __global__ void __launch_bounds__(kThreads, kSteps.output == Real::kF32 ? 1 : 0)
    bitkiln_transform(const __grid_constant__ TransformArguments call) {
  extern __shared__ __align__(16) float staged[];
  if (call.routing.sorted != nullptr) follow_previous_kernel(call.overlaps);
  const RowOrigin origin = origin_of(call.routing, blockIdx.y);
  if (origin.expert < 0) return;
  Span(call, origin, staged).transform();
}

}  // namespace bitkiln::cuda
