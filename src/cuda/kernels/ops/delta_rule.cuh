#pragma once

#include "cuda/kernels/ops/activation.cuh"
#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"
#include "cuda/kernels/ptx/real_array.cuh"

// The gated delta rule, a value head to a thread block, which keeps the head's state in registers.
// Only the recurrence goes token by token: the convolution before it and the norm after it take a
// chunk of tokens at once. The generated source defines kType and kRule, a DeltaRuleShape.
namespace bitkiln::cuda {

constexpr int kThreads = kRule.threads();
constexpr int kKeyDim = kRule.key_dim;
constexpr int kValueDim = kRule.value_dim;
constexpr int kChannels = kRule.channels();
constexpr int kChunk = kRule.chunk;
constexpr int kKeyLanes = DeltaRuleShape::kKeyLanes;

struct alignas(16) Chunk {
  float qkv[kChunk][kChannels];
  float outputs[kChunk][kValueDim];
  float4 terms[kChunk];  // the state's decay, beta, and the factors that normalize k and q
};

// The causal convolution of a thread's channels of the head's q, k and v.
class Convolution {
 public:
  BITKILN_INLINE Convolution(const DeltaRuleArguments& call, int head)
      : history_(call.history + i64{blockIdx.x} * kPast * kChannels + threadIdx.x) {
    const int key_head = head / (call.value_heads / call.key_heads);
    for_each_channel([&](int i, int channel) {
      const int keys = call.key_heads * kKeyDim;
      columns_[i] = channel < 2 * kKeyDim
                        ? channel / kKeyDim * keys + key_head * kKeyDim + channel % kKeyDim
                        : 2 * keys + head * kValueDim + channel - 2 * kKeyDim;
      BITKILN_UNROLL
      for (int tap = 0; tap < kRule.taps; ++tap) {
        weights_[i][tap] =
            load_weight(call.convolution, call.convolution_type, columns_[i] * kRule.taps + tap);
        if (tap < kPast)
          window_[i][tap] = load_real(history_, kType, tap * kChannels + i * kThreads);
      }
    });
  }

  // The first `padding` of the `tokens` count as zeros.
  BITKILN_INLINE void apply(const Half* first_row, i64 stride, int tokens, int padding,
                            Chunk& chunk) {
    Half inputs[kOwn][kChunk];
    for_each_channel([&](int i, int) {
      BITKILN_UNROLL
      for (int t = 0; t < kChunk; ++t)
        inputs[i][t] = t < tokens && t >= padding ? first_row[t * stride + columns_[i]] : 0;
    });
    for_each_channel([&](int i, int channel) {
      BITKILN_UNROLL
      for (int t = 0; t < kChunk; ++t) {
        if (t >= tokens) break;
        window_[i][kPast] = float_of_half<kType>(inputs[i][t], 0);
        float sum = 0;
        BITKILN_UNROLL
        for (int tap = 0; tap < kRule.taps; ++tap) {
          sum += weights_[i][tap] * window_[i][tap];
          if (tap < kPast) window_[i][tap] = window_[i][tap + 1];
        }
        chunk.qkv[t][channel] = sum * sigmoid(sum);
      }
    });
  }

  BITKILN_INLINE void store_history() const {
    for_each_channel([&](int i, int) {
      BITKILN_UNROLL
      for (int tap = 0; tap < kPast; ++tap)
        store_real<kType>(history_, tap * kChannels + i * kThreads, window_[i][tap]);
    });
  }

 private:
  static constexpr int kPast = kRule.taps - 1;
  static constexpr int kOwn = pieces(kChannels, kThreads);

  template <class Body>
  static BITKILN_INLINE void for_each_channel(Body body) {
    BITKILN_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const int channel = i * kThreads + threadIdx.x;
      if (channel < kChannels) body(i, channel);
    }
  }

  Half* history_;
  int columns_[kOwn];
  float weights_[kOwn][kRule.taps];
  float window_[kOwn][kRule.taps];
};

// Four columns of the state, in the rows 32·j + 4·(lane % 8) + i. No column needs another, so warps
// do not wait for each other between tokens.
class State {
 public:
  BITKILN_INLINE explicit State(const DeltaRuleArguments& call)
      : first_(reinterpret_cast<float4*>(call.state) +
               (i64{blockIdx.x} * kKeyDim + threadIdx.x % kKeyLanes * 4) * (kValueDim / 4) +
               threadIdx.x / kKeyLanes) {
    BITKILN_UNROLL
    for (int row = 0; row < kRows; ++row) rows_[row] = *address(row);
  }

  BITKILN_INLINE void store() const {
    BITKILN_UNROLL
    for (int row = 0; row < kRows; ++row) *address(row) = rows_[row];
  }

  BITKILN_INLINE void advance(Chunk& chunk, int t) {
    const auto [decay, beta, key_factor, query_factor] = chunk.terms[t];
    const int column = threadIdx.x / kKeyLanes * 4;
    float key[kRows];
    float query[kRows];
    load_rows(key, chunk.qkv[t] + kKeyDim);
    load_rows(query, chunk.qkv[t]);
    const float4 value = *reinterpret_cast<const float4*>(chunk.qkv[t] + 2 * kKeyDim + column);
    const float4 recalled = product(key, decay * key_factor);
    const float rate = beta * key_factor;
    const float4 change{rate * (value.x - recalled.x), rate * (value.y - recalled.y),
                        rate * (value.z - recalled.z), rate * (value.w - recalled.w)};
    BITKILN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float4& row = rows_[i];
      row = {decay * row.x + key[i] * change.x, decay * row.y + key[i] * change.y,
             decay * row.z + key[i] * change.z, decay * row.w + key[i] * change.w};
    }
    const float4 output = product(query, query_factor);
    if (threadIdx.x % kKeyLanes == 0)
      *reinterpret_cast<float4*>(chunk.outputs[t] + column) = output;
  }

 private:
  static constexpr int kRows = kKeyDim / kKeyLanes;

  BITKILN_INLINE float4* address(int row) const {
    return first_ + (row / 4 * 32 + row % 4) * (kValueDim / 4);
  }

  static BITKILN_INLINE void load_rows(float (&entries)[kRows], const float* vector) {
    BITKILN_UNROLL
    for (int j = 0; j < kRows / 4; ++j) {
      const float4 four = reinterpret_cast<const float4*>(vector)[8 * j + threadIdx.x % kKeyLanes];
      entries[4 * j] = four.x, entries[4 * j + 1] = four.y;
      entries[4 * j + 2] = four.z, entries[4 * j + 3] = four.w;
    }
  }

  BITKILN_INLINE float4 product(const float (&vector)[kRows], float factor) const {
    float4 sums{};
    BITKILN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      sums = {sums.x + vector[i] * rows_[i].x, sums.y + vector[i] * rows_[i].y,
              sums.z + vector[i] * rows_[i].z, sums.w + vector[i] * rows_[i].w};
    }
    return {factor * warp_sum<kKeyLanes>(sums.x), factor * warp_sum<kKeyLanes>(sums.y),
            factor * warp_sum<kKeyLanes>(sums.z), factor * warp_sum<kKeyLanes>(sums.w)};
  }

  float4* first_;
  float4 rows_[kRows];
};

// By a whole warp.
template <int kLength>
BITKILN_INLINE float sum_of_squares(const float* vector) {
  float sum = 0;
  BITKILN_UNROLL
  for (int first = 0; first < kLength; first += kLanes) {
    const float entry = first + lane_index() < kLength ? vector[first + lane_index()] : 0;
    sum += entry * entry;
  }
  return warp_sum(sum);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    bitkiln_delta_rule(const __grid_constant__ DeltaRuleArguments call) {
  __shared__ Chunk chunk;
  constexpr int kWarps = kThreads / kLanes;
  constexpr int kLaneOutputs = pieces(kValueDim, kLanes);
  constexpr float kLengthEpsilon = 1e-6F;

  let_next_kernel_start_if(call.overlaps);
  const int head = blockIdx.x % call.value_heads;
  const int sequence = blockIdx.x / call.value_heads;
  const int lane = lane_index();
  State state(call);
  Convolution convolution(call, head);
  const int padding = call.sequences.starts[sequence] - call.sequences.lengths[sequence];
  const float decay_rate = -expf(load_weight(call.a_log, call.a_log_type, head));
  const float dt_bias = load_weight(call.dt_bias, call.dt_bias_type, head);
  float gains[kLaneOutputs];
  BITKILN_UNROLL
  for (int i = 0; i < kLaneOutputs; ++i) {
    const int entry = min(i * kLanes + lane, kValueDim - 1);
    gains[i] = call.norm.offset + load_weight(call.norm.weight, call.norm.type, entry);
  }
  await_previous_kernel_if_any();

  BITKILN_ROLLED
  for (int first = 0; first < call.sequences.step_tokens; first += kChunk) {
    const int tokens = min(kChunk, call.sequences.step_tokens - first);
    const i64 row = i64{sequence} * call.sequences.step_tokens + first;
    const Half* z = call.z.data + row * call.z.stride + head * kValueDim;
    // Each lane reads the gates of one token, and passes them on below.
    const i64 own_row = row + min(lane, tokens - 1);
    const float a = load_real(call.a.data, kType, own_row * call.a.stride + head) + dt_bias;
    const float b = load_real(call.b.data, kType, own_row * call.b.stride + head);
    for (int t = warp_index(); t < tokens; t += kWarps) {
      if (16 * lane < kValueDim) prefetch_line(z + t * call.z.stride + 16 * lane);
    }
    convolution.apply(call.qkv.data + row * call.qkv.stride, call.qkv.stride, tokens,
                      padding - first, chunk);
    const float decay = expf(decay_rate * (a > 20 ? a : log1pf(expf(a))));
    __syncthreads();
    for (int t = warp_index(); t < tokens; t += kWarps) {
      const float key = sum_of_squares<kKeyDim>(chunk.qkv[t] + kKeyDim) + kLengthEpsilon;
      const float query = sum_of_squares<kKeyDim>(chunk.qkv[t]) + kLengthEpsilon;
      if (lane == t) chunk.terms[t] = {decay, sigmoid(b), rsqrtf(key), rsqrtf(query * kKeyDim)};
    }
    __syncthreads();
    BITKILN_ROLLED
    for (int t = 0; t < tokens; ++t) state.advance(chunk, t);
    __syncthreads();
    for (int t = warp_index(); t < tokens; t += kWarps) {
      const float squares = sum_of_squares<kValueDim>(chunk.outputs[t]);
      const float factor = rsqrtf(squares / kValueDim + call.norm.epsilon);
      Half* y = call.y + ((row + t) * call.value_heads + head) * kValueDim;
      BITKILN_UNROLL
      for (int i = 0; i < kLaneOutputs; ++i) {
        const int entry = i * kLanes + lane;
        if (entry >= kValueDim) break;
        const float gate = load_real(z, kType, t * call.z.stride + entry);
        store_real<kType>(y, entry,
                          chunk.outputs[t][entry] * factor * gains[i] * (gate * sigmoid(gate)));
      }
    }
  }
  state.store();
  convolution.store_history();
}

}  // namespace bitkiln::cuda
