#pragma once

#include "cuda/kernels/ops/config.hpp"
#include "cuda/kernels/ops/router.cuh"

// ChooseExperts, a row to a warp. The generated source defines kType and kExperts.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kChooseWarps* kLanes)
    bitkiln_choose_experts(const __grid_constant__ ChooseArguments call) {
  follow_previous_kernel(call.overlaps);
  const i64 row = blockIdx.x * kChooseWarps + warp_index();
  if (row >= call.rows) return;
  ExpertRanking<kType, kExperts> ranking(call.logits + row * kExperts);
  BITKILN_ROLLED
  for (int rank = 0; rank < call.top_k; ++rank) {
    const int expert = ranking.next().expert;
    if (lane_index() == 0) call.ids[row * call.top_k + rank] = expert;
  }
}

}  // namespace bitkiln::cuda
