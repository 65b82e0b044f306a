#pragma once

#include "cuda/kernels/ops/score_order.cuh"

// Sample, a sequence to a thread block. Nothing is sorted: each filter is a floor under the scores,
// and each pass over them skips the chunks that lie below the floor.
namespace bitkiln::cuda {

constexpr int kWarps = kSampleThreads / kLanes;
static_assert(kWarps == kLanes);

// Every thread gets the same result. `reduce` does the same for a warp.
template <class T, class Reduce>
BITKILN_INLINE T over_block(T value, Reduce reduce) {
  __shared__ T parts[kWarps];
  value = reduce(value);
  __syncthreads();  // the last call's parts have been read
  if (lane_index() == 0) parts[threadIdx.x / kLanes] = value;
  __syncthreads();
  return reduce(parts[lane_index()]);
}

BITKILN_INLINE int block_count(int count) {
  return over_block(count, [](int value) { return __reduce_add_sync(kAllLanes, value); });
}

BITKILN_INLINE u64 block_max(u64 ranked) {
  return over_block(ranked, [](u64 value) { return warp_max(value); });
}

// A token's place in the order of top-p, where the last of equal scores ranks higher.
BITKILN_INLINE u64 place_of(u32 key, u32 token) { return u64{key} << 32 | token; }

class Scores {
 public:
  // `chunk_keys` is shared memory. A thread reads only the entries that it has written.
  BITKILN_INLINE Scores(const SampleArguments& call, u32* chunk_keys)
      : call_(call),
        row_(i64{blockIdx.x} * call.vocabulary),
        chunks_(pieces(call.vocabulary, kChunkScores)),
        own_chunk_(lane_index() * kWarps + threadIdx.x / kLanes),
        chunk_keys_(chunk_keys + threadIdx.x) {
    u64 best = 0;
    for (int first = 0; first < chunks_; first += kSampleThreads) {
      const int chunk = first + own_chunk_;
      const u64 ranked = chunk < chunks_ ? call.maxima[i64{blockIdx.x} * chunks_ + chunk] : 0;
      chunk_keys_[first] = ranked >> 32;
      best = max(best, ranked);
    }
    best = block_max(best);
    best_token_ = token_of(best);
    largest_ = score_of_key(best >> 32);
  }

  BITKILN_INLINE int draw() const {
    if (call_.noise == nullptr) return best_token_;
    if (largest_ - largest_ != 0) return -1;  // infinities and NaN have no probabilities
    const bool has_top_k = call_.top_k > 0 && call_.top_k < call_.vocabulary;
    u64 floor = place_of(has_top_k ? floor_of_top_k() : 1, 0);
    if (call_.top_p >= 1) return race(floor);
    // The winner among more tokens is also the winner among fewer, if it is one of those. So top-p
    // need only test the winner and, if it fails, race again among those that rank above it.
    const float kept = call_.top_p * mass(floor);
    while (true) {
      const u32 winner = race(floor);
      floor = place_of(key_of(call_.scores[row_ + winner]), winner) + 1;
      const float above = mass(floor);
      if (above < kept || above == 0) return winner;
    }
  }

 private:
  // Calls body(token, score, noise) for the tokens from `floor` up.
  template <bool kWithNoise = false, class Body>
  BITKILN_INLINE void for_each_from(u64 floor, Body body) const {
    constexpr int kOwn = kChunkScores / kLanes;
    for (int first = 0; first < chunks_; first += kSampleThreads) {
      u32 live = __ballot_sync(kAllLanes, chunk_keys_[first] >= floor >> 32);
      for (; live != 0; live &= live - 1) {
        const int chunk = first + (__ffs(live) - 1) * kWarps + threadIdx.x / kLanes;
        const int first_token = chunk * kChunkScores + lane_index();
        float scores[kOwn];
        float noise[kOwn];
        BITKILN_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          const i64 index = row_ + min(first_token + i * kLanes, call_.vocabulary - 1);
          scores[i] = call_.scores[index];
          noise[i] = kWithNoise ? call_.noise[index] : 0;
        }
        BITKILN_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          const int token = first_token + i * kLanes;
          if (token < call_.vocabulary && place_of(key_of(scores[i]), token) >= floor)
            body(token, scores[i], noise[i]);
        }
      }
    }
  }

  // A key that the k-th largest score reaches, and no smaller score does. It is found bit by bit.
  BITKILN_INLINE u32 floor_of_top_k() const {
    u32 floor = 0;
    BITKILN_ROLLED
    for (u32 bit = 1U << 31; bit != 0; bit >>= 1) {
      // The chunks' maxima often settle it. If not, fewer than k chunks have to be read.
      int count = 0;
      for (int first = 0; first < chunks_; first += kSampleThreads)
        count += __syncthreads_count(chunk_keys_[first] >= (floor | bit));
      if (count > 0 && count < call_.top_k) {
        count = 0;
        for_each_from(place_of(floor | bit, 0), [&](int, float, float) { ++count; });
        count = block_count(count);
        if (count == call_.top_k) return floor | bit;
      }
      if (count >= call_.top_k) floor |= bit;
    }
    return floor;
  }

  // Relative to the likeliest token's.
  BITKILN_INLINE float probability(float score) const {
    return __expf((score - largest_) * inverse_temperature_);
  }

  BITKILN_INLINE float mass(u64 floor) const {
    float sum = 0;
    for_each_from(floor, [&](int, float score, float) { sum += probability(score); });
    return over_block(sum, [](float value) { return warp_sum(value); });
  }

  BITKILN_INLINE u32 race(u64 floor) const {
    u64 best = 0;
    for_each_from<true>(floor, [&](int token, float score, float noise) {
      const float odds = probability(score);
      if (odds > 0 && odds >= fminf(call_.min_p, 1))
        best = max(best, ranked_first(key_of(__fdividef(odds, noise)), token));
    });
    return token_of(block_max(best));
  }

  const SampleArguments& call_;
  i64 row_;
  int chunks_;
  int own_chunk_;  // neighbouring chunks go to different warps
  u32* chunk_keys_;
  u32 best_token_;
  float largest_;
  float inverse_temperature_ = fminf(1 / call_.temperature, 1e38F);
};

extern "C" __global__ void __launch_bounds__(kSampleThreads)
    bitkiln_sample(const __grid_constant__ SampleArguments call) {
  extern __shared__ u32 chunk_keys[];
  await_previous_kernel_if_any();
  const int sequence = blockIdx.x;
  const u32 slot = call.sequences.lengths[sequence];
  const bool was_finished = call.finished != nullptr && call.finished[sequence] != 0;
  const i64 drawn = Scores(call, chunk_keys).draw();
  if (threadIdx.x == 0 && slot < call.sequences.slots) {
    call.sequences.tokens[i64{sequence} * call.sequences.slots + slot] =
        was_finished ? call.pad_token : drawn;
  }
  if (call.finished == nullptr || was_finished) return;
  for (int i = threadIdx.x; i < call.end_token_count; i += kSampleThreads) {
    if (call.end_tokens[i] == drawn) call.finished[sequence] = 1;
  }
}

}  // namespace bitkiln::cuda
