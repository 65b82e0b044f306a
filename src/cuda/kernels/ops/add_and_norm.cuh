#pragma once

#include "cuda/kernels/ops/activation.cuh"
#include "cuda/kernels/ops/piece.cuh"
#include "cuda/kernels/ops/router.cuh"

// AddAndNorm, a row to a thread block. The generated source defines kType, kWidth, kSource,
// kExperts, kTopK, kNormType, kNormsBranch and kBranchNormType.
namespace bitkiln::cuda {

constexpr int kThreads = add_and_norm_threads(kWidth);
constexpr int kRowPieces = kWidth / kPieceEntries;
constexpr int kPieces = pieces(kRowPieces, kThreads);

// A thread's share of a row. Zeros lie past the row's end.
using RowShare = float[kPieces][kPieceEntries];

template <class Body>
BITKILN_INLINE void for_each_piece(Body body) {
  BITKILN_UNROLL
  for (int i = 0; i < kPieces; ++i) {
    const int place = i * kThreads + threadIdx.x;
    if (place < kRowPieces) body(i, place);
  }
}

template <class Body>
BITKILN_INLINE void for_each_entry(Body body) {
  BITKILN_UNROLL
  for (int i = 0; i < kPieces * kPieceEntries; ++i) body(i / kPieceEntries, i % kPieceEntries);
}

template <Real kStored>
struct StoredShare {
  Piece<kStored> of[kPieces];

  BITKILN_INLINE void load(const void* array, i64 row) {
    for_each_piece([&](int i, int place) { of[i].load(array, row * kRowPieces + place); });
  }

  BITKILN_INLINE void add_to(RowShare& sums, float factor) const {
    for_each_entry([&](int i, int j) { sums[i][j] += factor * of[i][j]; });
  }
};

// kUse tells apart the calls of one kernel, which then need no barrier between them.
template <int kUse, Real kStored>
BITKILN_INLINE void normalize(RowShare& row, const StoredShare<kStored>& weight,
                              const NormWeights& norm) {
  __shared__ float warp_sums[kThreads / kLanes];
  float squares = 0;
  for_each_entry([&](int i, int j) { squares += row[i][j] * row[i][j]; });
  squares = warp_sum(squares);
  if (lane_index() == 0) warp_sums[threadIdx.x / kLanes] = squares;
  __syncthreads();
  squares = 0;
  BITKILN_UNROLL
  for (const float part : warp_sums) squares += part;
  const float factor = rsqrtf(squares / kWidth + norm.epsilon);
  for_each_entry([&](int i, int j) { row[i][j] *= factor * (norm.offset + weight.of[i][j]); });
}

BITKILN_INLINE void load_embedding(const AddAndNormArguments& call, RowShare& branch) {
  const SequenceArguments& sequences = call.sequences;
  const int sequence = blockIdx.x / sequences.step_tokens;
  const u32 slot = sequences.lengths[sequence] + blockIdx.x % sequences.step_tokens;
  const u64 token =
      slot < sequences.slots ? sequences.tokens[i64{sequence} * sequences.slots + slot] : -1;
  StoredShare<kType> row;
  if (token < call.vocabulary) row.load(call.branch, token);
  row.add_to(branch, token < call.vocabulary ? 1 : float_from_bits(0x7FC00000));
}

template <int kCount>
BITKILN_INLINE void sum_experts(const AddAndNormArguments& call, RowShare& branch) {
  // As many outputs are in flight as 64 registers hold.
  constexpr int kAtOnce = kPieces * kTopK <= 16 ? kTopK : 1;
  const i64 row = blockIdx.x;
  ExpertRanking<kType, kCount> ranking(call.router_logits + row * kCount);
  float largest = 0;
  float mass = 0;
  BITKILN_ROLLED
  for (int first = 0; first < kTopK; first += kAtOnce) {
    StoredShare<kType> outputs[kAtOnce];
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) outputs[i].load(call.branch, row * kTopK + first + i);
    BITKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const float logit = ranking.next().logit;
      if (first + i == 0) largest = logit;
      const float odds = __expf(logit - largest);
      mass += odds;
      outputs[i].add_to(branch, odds);
    }
  }
  if (!call.renormalizes) mass += ranking.remaining_mass(largest);
  for_each_entry([&, factor = 1 / mass](int i, int j) { branch[i][j] *= factor; });
  if (call.shared == nullptr) return;
  StoredShare<kType> shared;
  shared.load(call.shared, row);
  const bool is_gated = call.shared_gate != nullptr;
  shared.add_to(branch, is_gated ? sigmoid(float_of_half<kType>(call.shared_gate[row], 0)) : 1);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    bitkiln_add_and_norm(const __grid_constant__ AddAndNormArguments call) {
  let_next_kernel_start_if(call.overlaps);
  StoredShare<kNormType> weight;
  StoredShare<kBranchNormType> branch_weight;
  weight.load(call.norm.weight, 0);
  if constexpr (kNormsBranch) branch_weight.load(call.branch_norm.weight, 0);
  await_previous_kernel_if_any();

  StoredShare<Real::kF32> residual;
  if (!call.starts) residual.load(call.residual, blockIdx.x);
  RowShare row = {};
  if constexpr (kSource == BranchSource::kEmbedding) {
    load_embedding(call, row);
  } else if constexpr (kSource == BranchSource::kExperts) {
    sum_experts<kExperts>(call, row);
  } else {
    StoredShare<kType> branch;
    branch.load(call.branch, blockIdx.x);
    branch.add_to(row, 1);
  }
  if constexpr (kNormsBranch) normalize<0>(row, branch_weight, call.branch_norm);
  for_each_entry([&](int i, int j) { row[i][j] = residual.of[i][j] + call.scale * row[i][j]; });
  const i64 first = i64{blockIdx.x} * kRowPieces;
  for_each_piece(
      [&](int i, int place) { Piece<Real::kF32>::store(call.residual, first + place, row[i]); });
  normalize<1>(row, weight, call.norm);
  for_each_piece([&](int i, int place) { Piece<kType>::store(call.x, first + place, row[i]); });
}

}  // namespace bitkiln::cuda
