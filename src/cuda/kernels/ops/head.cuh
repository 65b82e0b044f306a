#pragma once

#include "cuda/kernels/ops/activation.cuh"
#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"
#include "cuda/kernels/ptx/real_array.cuh"

// What the attention kernels share. The generated source defines kType and kHeads, a HeadShape.
namespace bitkiln::cuda {

constexpr int kHeadDim = kHeads.head_dim;
constexpr float kLog2E = 1.44269504F;
// A softmax's maximum starts here. Unlike minus infinity, it can be subtracted from itself.
constexpr float kLowestMaximum = -1e30F;

BITKILN_INLINE float masked_score() { return float_from_bits(0xFF800000); }  // minus infinity

// A score from a product of a query and a key, in units of ln 2.
BITKILN_INLINE float score_of(const AttentionArguments& call, float product) {
  if constexpr (!kHeads.caps_scores) return product * (call.scale * kLog2E);
  return tanhf(product * (call.scale / call.soft_cap)) * (call.soft_cap * kLog2E);
}

BITKILN_INLINE float sink_of(const AttentionArguments& call, int head) {
  return call.sinks == nullptr ? masked_score()
                               : load_weight(call.sinks, call.sink_type, head) * kLog2E;
}

BITKILN_INLINE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The first slot that the query at `slot` sees.
BITKILN_INLINE int first_visible(const AttentionArguments& call, int start, int slot) {
  return max(max(start, 0), call.window > 0 ? slot - call.window + 1 : 0);
}

// Where a sequence's key head starts in either cache.
BITKILN_INLINE i64 cache_offset(const AttentionArguments& call, int sequence, int key_head) {
  return (i64{sequence} * call.key_heads + key_head) * call.capacity * kHeadDim;
}

// A warp holds a head as *quads*: two neighbouring entries, and the two that rotate with them.
constexpr int kLaneQuads = pieces(kHeadDim / 4, kLanes);

// Calls body(i, first, second) with the places of the two pairs of each of the lane's quads.
template <class Body>
BITKILN_INLINE void for_each_quad(Body body) {
  constexpr int kHalf = kHeads.rotary_width / 2;
  BITKILN_UNROLL
  for (int i = 0; i < kLaneQuads; ++i) {
    const int pair = 2 * (i * kLanes + lane_index());
    if (2 * pair < kHeadDim)
      body(i, pair < kHalf ? pair : 2 * pair, pair < kHalf ? pair + kHalf : 2 * pair + 2);
  }
}

struct Rotation {
  float2 cos[kLaneQuads];
  float2 sin[kLaneQuads];

  BITKILN_INLINE Rotation(const AttentionArguments& call, int sequence, u32 slot) {
    const float* table = call.rotary + sequence * call.rotary_batch_stride +
                         i64{min(slot, u32(call.rotary_slots) - 1)} * kHeads.rotary_width;
    BITKILN_UNROLL
    for (int i = 0; i < kLaneQuads; ++i) cos[i] = {1, 1}, sin[i] = {0, 0};
    for_each_quad([&](int i, int first, int second) {
      if (first >= kHeads.rotary_width) return;
      cos[i] = *reinterpret_cast<const float2*>(table + first);
      sin[i] = *reinterpret_cast<const float2*>(table + second);
    });
  }
};

struct HeadNorm {
  float gains[kLaneQuads][4] = {};
  float epsilon;
  bool is_present;

  BITKILN_INLINE explicit HeadNorm(const NormWeights& norm)
      : epsilon(norm.epsilon), is_present(norm.weight != nullptr) {
    if (!is_present) return;
    for_each_quad([&](int i, int first, int second) {
      BITKILN_UNROLL
      for (int j = 0; j < 4; ++j) {
        gains[i][j] =
            norm.offset + load_weight(norm.weight, norm.type, (j < 2 ? first : second) + j % 2);
      }
    });
  }
};

// A query, key or value. Zeros lie past its end.
struct Head {
  u32 pairs[kLaneQuads][2] = {};

  BITKILN_INLINE explicit Head(const Half* source) {
    for_each_quad([&](int i, int first, int second) {
      pairs[i][0] = *reinterpret_cast<const u32*>(source + first);
      pairs[i][1] = *reinterpret_cast<const u32*>(source + second);
    });
  }

  BITKILN_INLINE float at(int i, int j) const {
    return float_of_half<kType>(pairs[i][j / 2], j % 2);
  }

  BITKILN_INLINE float dot(const Head& other) const {
    float sum = 0;
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kLaneQuads; ++i) sum += at(i / 4, i % 4) * other.at(i / 4, i % 4);
    return warp_sum(sum);
  }

  BITKILN_INLINE void normalize_and_rotate(const HeadNorm& norm, const Rotation& rotation) {
    const float factor = norm.is_present ? rsqrtf(dot(*this) / kHeadDim + norm.epsilon) : 1;
    BITKILN_UNROLL
    for (int i = 0; i < kLaneQuads; ++i) {
      float x[4];
      BITKILN_UNROLL
      for (int j = 0; j < 4; ++j)
        x[j] = at(i, j) * (norm.is_present ? factor * norm.gains[i][j] : 1);
      const float2 cos = rotation.cos[i];
      const float2 sin = rotation.sin[i];
      pairs[i][0] = pair_of<kType>(x[0] * cos.x - x[2] * sin.x, x[1] * cos.y - x[3] * sin.y);
      pairs[i][1] = pair_of<kType>(x[2] * cos.x + x[0] * sin.x, x[3] * cos.y + x[1] * sin.y);
    }
  }

  BITKILN_INLINE void store(Half* destination) const {
    for_each_quad([&](int i, int first, int second) {
      *reinterpret_cast<u32*>(destination + first) = pairs[i][0];
      *reinterpret_cast<u32*>(destination + second) = pairs[i][1];
    });
  }
};

// Two neighbouring outputs of a head, with their gates.
BITKILN_INLINE u32 gated_pair(float first, float second, u32 gates) {
  if constexpr (!kHeads.gated) return pair_of<kType>(first, second);
  return pair_of<kType>(first * sigmoid(float_of_half<kType>(gates, 0)),
                        second * sigmoid(float_of_half<kType>(gates, 1)));
}

}  // namespace bitkiln::cuda
