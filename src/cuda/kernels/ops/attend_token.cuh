#pragma once

#include "cuda/kernels/ops/head.cuh"

// Attention for one new token of each sequence.
//
// A row of the grid has the query heads of one key head, and splits the cached keys among its
// thread blocks. Each warp takes *tiles* of 16 keys straight into registers, the first before the
// previous kernel has ended. Keys and values are the tensor cores' A operand, and the heads are the
// narrow side. The order of a head's entries is whatever suits 16-byte loads.
//
// Warps merge their softmaxes in shared memory, where the new token joins them. Thread blocks merge
// theirs in the last one to finish. Both go in a fixed order.
namespace bitkiln::cuda {

constexpr int kWarps = HeadShape::kWarps;
constexpr int kThreads = kWarps * kLanes;
constexpr int kSetHeads = kHeads.set_heads();
constexpr int kPitch = kHeads.partial_pitch();
constexpr int kTileKeys = 16;
// This many tiles for each warp are quicker in one thread block than split among several.
constexpr int kUnsplitRounds = 2;
constexpr int kKeyRuns = pieces(kHeadDim, 32);    // four lanes load a run of a key
constexpr int kValueRuns = pieces(kHeadDim, 64);  // eight lanes load a run of a value

// Gives zeros unless `wanted`.
BITKILN_INLINE void load_cached(u32 (&words)[4], const Half* address, bool wanted, u64 policy) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      " @p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %6;}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(address), "r"(u32{wanted}), "l"(policy));
}

// What a thread block attends to.
struct Share {
  int sequence;
  int key_head;
  int first_head;
  int heads;
  int slot;        // of the new token
  int first_slot;  // that it sees
  int splits;      // the thread blocks of this row of the grid that have work
  int first_tile;
  int end_tile;

  BITKILN_INLINE explicit Share(const AttentionArguments& call) {
    const u32 set = blockIdx.y % kHeads.head_sets();
    key_head = blockIdx.y / kHeads.head_sets() % call.key_heads;
    sequence = blockIdx.y / kHeads.head_sets() / call.key_heads;
    first_head = key_head * kHeads.group + set * kSetHeads;
    heads = min(kSetHeads, kHeads.group - int(set) * kSetHeads);
    slot = max(call.sequences.lengths[sequence], 0);
    first_slot = first_visible(call, call.sequences.starts[sequence], slot);
    const int lowest = first_slot / kTileKeys;
    const u32 tiles = first_slot < slot ? pieces(slot, kTileKeys) - lowest : 0;
    const int rounds = pieces(tiles, kWarps);
    splits = rounds <= kUnsplitRounds ? 1 : min(rounds, int(gridDim.x));
    first_tile = lowest + tiles * blockIdx.x / splits;
    end_tile = lowest + tiles * (blockIdx.x + 1) / splits;
  }

  BITKILN_INLINE bool sees(int tile, int key) const {
    const int place = tile * kTileKeys + key;
    return tile < end_tile && place >= first_slot && place < slot;
  }
};

// One warp's softmax over its tiles. Lane l has heads 2·(l%4) and 2·(l%4) + 1.
class WarpAttention {
 public:
  BITKILN_INLINE WarpAttention(const AttentionArguments& call, const Share& share)
      : call_(call),
        share_(share),
        start_(cache_offset(call, share.sequence, share.key_head)),
        policy_(cache_policy(true)),
        tile_(share.first_tile + warp_index()) {
    load_keys(tile_);
    load_values(tile_);
    // The second tile comes to L2 meanwhile, a line to a lane.
    const int second = tile_ + kWarps;
    if (second >= share.end_tile) return;
    for (int entry = 64 * lane_index(); entry < kTileKeys * kHeadDim; entry += 64 * kLanes) {
      prefetch_to_l2(call.key_cache + tile_offset(second) + entry);
      prefetch_to_l2(call.value_cache + tile_offset(second) + entry);
    }
  }

  // `queries` is [8][32 · kKeyRuns] in shared memory.
  BITKILN_INLINE void attend(const Half* queries) {
    const auto* own = reinterpret_cast<const uint4*>(queries) + lane_index() / 4 * 4 * kKeyRuns +
                      lane_index() % 4;
    BITKILN_ROLLED
    for (; tile_ < share_.end_tile; tile_ += kWarps) {
      float scores[2][4] = {};  // two chains of products overlap
      BITKILN_UNROLL
      for (int run = 0; run < kKeyRuns; ++run) {
        const uint4 piece = own[4 * run];
        const u32 query[4] = {piece.x, piece.y, piece.z, piece.w};
        BITKILN_UNROLL
        for (int half = 0; half < 2; ++half) {
          const u32 operand[4] = {keys_[run][0][2 * half], keys_[run][1][2 * half],
                                  keys_[run][0][2 * half + 1], keys_[run][1][2 * half + 1]};
          warp_mma<kType>(scores[half], operand, query + 2 * half);
        }
      }
      load_keys(tile_ + kWarps);
      BITKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const bool is_seen = share_.sees(tile_, lane_index() / 4 + 8 * (i / 2));
        scores[0][i] = is_seen ? score_of(call_, scores[0][i] + scores[1][i]) : masked_score();
      }
      add_values(scores[0]);
      load_values(tile_ + kWarps);
    }
  }

  // As [head][kPitch]: the weighted sum of the values, then the maximum and the sum of the weights.
  BITKILN_INLINE void store(float* partials) {
    const int lane = lane_index();
    BITKILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      BITKILN_UNROLL
      for (int distance = 4; distance < kLanes; distance *= 2)
        masses_[side] += __shfl_xor_sync(kAllLanes, masses_[side], distance);
      const int head = lane % 4 * 2 + side;
      if (head >= kSetHeads) continue;
      auto* row = reinterpret_cast<float4*>(partials + head * kPitch);
      if (lane < 4) row[kHeadDim / 4] = {maxima_[side], masses_[side], 0, 0};
      BITKILN_UNROLL
      for (int i = 0; i < 2 * kValueRuns; ++i) {
        const int quad = i / 2 * 16 + lane / 4 * 2 + i % 2;
        const auto& low = sums_[i / 2][i % 2 * 2];
        const auto& high = sums_[i / 2][i % 2 * 2 + 1];
        if (4 * quad < kHeadDim) row[quad] = {low[side], low[2 + side], high[side], high[2 + side]};
      }
    }
  }

 private:
  BITKILN_INLINE i64 tile_offset(u32 tile) const {
    return start_ + i64{tile * kTileKeys % u32(call_.capacity)} * kHeadDim;
  }

  BITKILN_INLINE void load_keys(int tile) {
    const int lane = lane_index();
    const Half* first = call_.key_cache + tile_offset(tile) + lane / 4 * kHeadDim + lane % 4 * 8;
    BITKILN_UNROLL
    for (int i = 0; i < 2 * kKeyRuns; ++i) {
      const int run = i % kKeyRuns;
      const int key = i / kKeyRuns * 8;
      load_cached(keys_[run][i / kKeyRuns], first + key * kHeadDim + 32 * run,
                  share_.sees(tile, lane / 4 + key) && 32 * run + lane % 4 * 8 < kHeadDim, policy_);
    }
  }

  BITKILN_INLINE void load_values(int tile) {
    const int lane = lane_index();
    const Half* first =
        call_.value_cache + tile_offset(tile) + lane % 4 * 2 * kHeadDim + lane / 4 * 8;
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kValueRuns; ++i) {
      const int run = i % kValueRuns;
      const int key = i / kValueRuns % 2 + i / kValueRuns / 2 * 8;
      load_cached(values_[run][i / kValueRuns], first + key * kHeadDim + 64 * run,
                  share_.sees(tile, lane % 4 * 2 + key) && 64 * run + lane / 4 * 8 < kHeadDim,
                  policy_);
    }
  }

  // scores[i] is for key lane / 4 + 8 · (i / 2), and the lane's head i % 2.
  BITKILN_INLINE void add_values(float (&scores)[4]) {
    float shrinks[2];
    BITKILN_UNROLL
    for (int side = 0; side < 2; ++side) {
      float maximum = fmaxf(maxima_[side], fmaxf(scores[side], scores[2 + side]));
      BITKILN_UNROLL
      for (int distance = 4; distance < kLanes; distance *= 2)
        maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, distance));
      shrinks[side] = power_of_two(maxima_[side] - maximum);
      maxima_[side] = maximum;
      scores[side] = power_of_two(scores[side] - maximum);
      scores[2 + side] = power_of_two(scores[2 + side] - maximum);
      masses_[side] = masses_[side] * shrinks[side] + scores[side] + scores[2 + side];
    }
    const u32 weights[2] = {transposed(pair_of<kType>(scores[0], scores[1])),
                            transposed(pair_of<kType>(scores[2], scores[3]))};
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kValueRuns; ++i) {
      const auto& rows = values_[i / 4];
      const int word = i % 4;
      // Each operand is one entry of two neighbouring values.
      const u32 operand[4] = {pick_bytes(rows[0][word], rows[1][word], 0x5410),
                              pick_bytes(rows[0][word], rows[1][word], 0x7632),
                              pick_bytes(rows[2][word], rows[3][word], 0x5410),
                              pick_bytes(rows[2][word], rows[3][word], 0x7632)};
      float(&sums)[4] = sums_[i / 4][word];
      BITKILN_UNROLL
      for (int j = 0; j < 4; ++j) sums[j] *= shrinks[j % 2];
      warp_mma<kType>(sums, operand, weights);
    }
  }

  const AttentionArguments& call_;
  const Share& share_;
  i64 start_;
  u64 policy_;
  int tile_;
  u32 keys_[kKeyRuns][2][4];
  u32 values_[kValueRuns][4][4];
  // [run][w][i] is entry 64 · run + 8 · (lane / 4) + 2 · w + i / 2 of the lane's head i % 2.
  float sums_[kValueRuns][4][4] = {};
  float maxima_[2] = {kLowestMaximum, kLowestMaximum};
  float masses_[2] = {};
};

// A softmax's weighted sum of four entries of the values, over some of the keys.
struct Partial {
  float4 sums = {};
  float maximum = kLowestMaximum;
  float mass = 0;

  template <int kCount>
  BITKILN_INLINE void add(const Partial (&others)[kCount]) {
    float most = maximum;
    BITKILN_UNROLL
    for (const Partial& other : others) most = fmaxf(most, other.maximum);
    const float shrink = power_of_two(maximum - most);
    *this = {
        {sums.x * shrink, sums.y * shrink, sums.z * shrink, sums.w * shrink}, most, mass * shrink};
    BITKILN_UNROLL
    for (const Partial& other : others) {
      const float weight = power_of_two(other.maximum - most);
      sums = {sums.x + weight * other.sums.x, sums.y + weight * other.sums.y,
              sums.z + weight * other.sums.z, sums.w + weight * other.sums.w};
      mass += weight * other.mass;
    }
  }
};

// A thread finishes some quads of outputs.
constexpr int kThreadQuads = pieces(kSetHeads * kHeadDim / 4, kThreads);

template <class Body>
BITKILN_INLINE void for_each_output_quad(const Share& share, Body body) {
  BITKILN_UNROLL
  for (int i = 0; i < kThreadQuads; ++i) {
    const u32 index = i * kThreads + threadIdx.x;
    const int head = index / (kHeadDim / 4);
    if (head < share.heads) body(i, head, int(index % (kHeadDim / 4) * 4));
  }
}

// Whether this thread block is the last of its row to have stored its partial results.
BITKILN_INLINE bool arrives_last(const AttentionArguments& call, const Share& share) {
  __syncthreads();
  u32 earlier = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(call.arrivals + blockIdx.y), "r"(share.splits - 1)
                 : "memory");
  }
  return __syncthreads_or(earlier == share.splits - 1) != 0;
}

// Returns false in all thread blocks but the one that ends with the totals.
BITKILN_INLINE bool merge_splits(const AttentionArguments& call, const Share& share,
                                 Partial (&totals)[kThreadQuads]) {
  constexpr int kAtOnce = 16;
  const auto row_of = [&](int split, int head) {
    return call.partials + ((blockIdx.y * gridDim.x + split) * kSetHeads + head) * kPitch;
  };
  for_each_output_quad(share, [&](int i, int head, int entry) {
    float* row = row_of(blockIdx.x, head);
    *reinterpret_cast<float4*>(row + entry) = totals[i].sums;
    if (entry == 0)
      *reinterpret_cast<float2*>(row + kHeadDim) = {totals[i].maximum, totals[i].mass};
  });
  if (!arrives_last(call, share)) return false;
  for_each_output_quad(share, [&](int i, int head, int entry) {
    totals[i] = {};
    BITKILN_ROLLED
    for (int first = 0; first < share.splits; first += kAtOnce) {
      Partial parts[kAtOnce];
      BITKILN_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        if (first + j >= share.splits) continue;
        const float* row = row_of(first + j, head);
        const float2 softmax = __ldcg(reinterpret_cast<const float2*>(row + kHeadDim));
        parts[j] = {__ldcg(reinterpret_cast<const float4*>(row + entry)), softmax.x, softmax.y};
      }
      totals[i].add(parts);
    }
  });
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    bitkiln_attend_token(const __grid_constant__ AttentionArguments call) {
  extern __shared__ __align__(16) float warp_partials[];  // [warp][head][kPitch]
  __shared__ __align__(16) Half queries[8][32 * kKeyRuns];
  __shared__ float own_scores[8];
  __shared__ float sinks[8];

  let_next_kernel_start_if(call.overlaps);
  const Share share(call);
  const int warp = warp_index();
  if (blockIdx.x >= share.splits) return;
  WarpAttention attention(call, share);
  for (int i = lane_index(); i < 16 * kKeyRuns; i += kLanes)
    reinterpret_cast<u32*>(queries[warp])[i] = 0;
  __syncwarp();

  // Warp w prepares query w, and its score with the new key. The first thread block keeps that key.
  const i64 row = share.sequence;
  const Half* new_value = call.values.data + row * call.values.stride + share.key_head * kHeadDim;
  const Half* own_queries =
      call.queries.data + row * call.queries.stride + share.first_head * kHeads.query_stride();
  if (warp < share.heads) {
    const Rotation rotation(call, share.sequence, share.slot);
    const HeadNorm query_norm(call.query_norm);
    const HeadNorm key_norm(call.key_norm);
    const float sink = sink_of(call, share.first_head + warp);
    await_previous_kernel_if_any();
    Head query(own_queries + warp * kHeads.query_stride());
    Head key(call.keys.data + row * call.keys.stride + share.key_head * kHeadDim);
    const Head value(new_value);
    query.normalize_and_rotate(query_norm, rotation);
    key.normalize_and_rotate(key_norm, rotation);
    query.store(queries[warp]);
    const float score = score_of(call, query.dot(key));
    const bool is_first = blockIdx.x == 0;
    if (lane_index() == 0) {
      own_scores[warp] = is_first && share.first_slot <= share.slot ? score : masked_score();
      sinks[warp] = is_first ? sink : masked_score();
    }
    if (is_first && warp == 0 && share.first_head == share.key_head * kHeads.group) {
      const i64 place = cache_offset(call, share.sequence, share.key_head) +
                        i64{share.slot % call.capacity} * kHeadDim;
      key.store(call.key_cache + place);
      value.store(call.value_cache + place);
    }
  } else {
    await_previous_kernel_if_any();
  }
  uint2 new_values[kThreadQuads];
  uint2 gates[kThreadQuads] = {};
  for_each_output_quad(share, [&](int i, int head, int entry) {
    new_values[i] = *reinterpret_cast<const uint2*>(new_value + entry);
    if constexpr (kHeads.gated)
      gates[i] = *reinterpret_cast<const uint2*>(own_queries + (2 * head + 1) * kHeadDim + entry);
  });
  __syncthreads();

  attention.attend(queries[0]);
  attention.store(warp_partials + warp * kSetHeads * kPitch);
  __syncthreads();

  Partial totals[kThreadQuads];
  for_each_output_quad(share, [&](int i, int head, int entry) {
    Partial parts[kWarps + 2];
    BITKILN_UNROLL
    for (int other = 0; other < kWarps; ++other) {
      const float* source = warp_partials + (other * kSetHeads + head) * kPitch;
      const float2 softmax = *reinterpret_cast<const float2*>(source + kHeadDim);
      parts[other] = {*reinterpret_cast<const float4*>(source + entry), softmax.x, softmax.y};
    }
    const uint2 value = new_values[i];
    parts[kWarps] = {{float_of_half<kType>(value.x, 0), float_of_half<kType>(value.x, 1),
                      float_of_half<kType>(value.y, 0), float_of_half<kType>(value.y, 1)},
                     own_scores[head],
                     1};
    parts[kWarps + 1] = {{}, sinks[head], 1};
    totals[i].add(parts);
  });
  if (share.splits > 1 && !merge_splits(call, share, totals)) return;

  Half* y = call.y + (row * call.key_heads * kHeads.group + share.first_head) * kHeadDim;
  for_each_output_quad(share, [&](int i, int head, int entry) {
    const float factor = totals[i].mass == 0 ? 0 : __fdividef(1, totals[i].mass);
    const float4 sums = totals[i].sums;
    *reinterpret_cast<uint2*>(y + head * kHeadDim + entry) = {
        gated_pair(sums.x * factor, sums.y * factor, gates[i].x),
        gated_pair(sums.z * factor, sums.w * factor, gates[i].y)};
  });
}

}  // namespace bitkiln::cuda
