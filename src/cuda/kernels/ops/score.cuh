#pragma once

#include "cuda/kernels/ops/score_order.cuh"

// Score, a chunk to a warp, which also notes the chunk's best token for the sampler. The generated
// source defines kType.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kScoreWarps* kLanes)
    bitkiln_score(const __grid_constant__ ScoreArguments call) {
  follow_previous_kernel(call.overlaps);
  const int chunks = pieces(call.vocabulary, kChunkScores);
  const int chunk = blockIdx.y * kScoreWarps + warp_index();
  if (chunk >= chunks) return;
  const i64 row = i64{blockIdx.x} * call.vocabulary;
  const int first = chunk * kChunkScores + lane_index();
  float scores[kChunkScores / kLanes];
  BITKILN_UNROLL
  for (int i = 0; i < kChunkScores / kLanes; ++i) {
    const i64 index = row + min(first + i * kLanes, call.vocabulary - 1);
    scores[i] =
        call.logits != nullptr ? float_of_half<kType>(call.logits[index], 0) : call.scores[index];
  }
  u64 best = 0;
  BITKILN_UNROLL
  for (int i = 0; i < kChunkScores / kLanes; ++i) {
    const int token = first + i * kLanes;
    if (token >= call.vocabulary) break;
    float score = scores[i];
    if (call.logits != nullptr) {
      score *= call.scale;
      if (call.cap != 0) score = call.cap * tanhf(score / call.cap);
      call.scores[row + token] = score;
    }
    best = max(best, ranked_first(key_of(score), token));
  }
  best = warp_max(best);
  if (lane_index() == 0) call.maxima[i64{blockIdx.x} * chunks + chunk] = best;
}

}  // namespace bitkiln::cuda
