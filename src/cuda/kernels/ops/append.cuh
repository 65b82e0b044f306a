#pragma once

#include "cuda/kernels/ops/head.cuh"

// The first kernel of a prompt's attention, a token to a thread block: it rotates the queries, and
// puts the keys and values in the cache.
namespace bitkiln::cuda {

extern "C" __global__ void __launch_bounds__(kAppendWarps* kLanes)
    bitkiln_append(const __grid_constant__ AttentionArguments call) {
  let_next_kernel_start_if(call.overlaps);
  const i64 row = blockIdx.x;
  const int sequence = blockIdx.x / call.sequences.step_tokens;
  const u32 slot = call.sequences.lengths[sequence] + blockIdx.x % call.sequences.step_tokens;
  const Rotation rotation(call, sequence, slot);
  const HeadNorm query_norm(call.query_norm);
  const HeadNorm key_norm(call.key_norm);
  await_previous_kernel_if_any();

  for (int head = warp_index(); head < call.key_heads; head += kAppendWarps) {
    Head key(call.keys.data + row * call.keys.stride + head * kHeadDim);
    const Head value(call.values.data + row * call.values.stride + head * kHeadDim);
    key.normalize_and_rotate(key_norm, rotation);
    const i64 place = cache_offset(call, sequence, head) + i64{slot % call.capacity} * kHeadDim;
    key.store(call.key_cache + place);
    value.store(call.value_cache + place);
  }
  // Two heads at a time keep more bytes in flight.
  const int heads = call.key_heads * kHeads.group;
  const Half* queries = call.queries.data + row * call.queries.stride;
  Half* rotated = call.rotated_queries + row * heads * kHeadDim;
  for (int head = 2 * warp_index(); head < heads; head += 2 * kAppendWarps) {
    Head first(queries + head * kHeads.query_stride());
    Head second(queries + min(head + 1, heads - 1) * kHeads.query_stride());
    first.normalize_and_rotate(query_norm, rotation);
    second.normalize_and_rotate(query_norm, rotation);
    first.store(rotated + head * kHeadDim);
    if (head + 1 < heads) second.store(rotated + (head + 1) * kHeadDim);
  }
}

}  // namespace bitkiln::cuda
