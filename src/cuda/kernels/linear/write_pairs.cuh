#pragma once

#include "cuda/kernels/linear/writer.cuh"

// The epilogue of a warp that has the whole sums of two strips. One store takes 8 rows of both, and
// so reaches half as many lines of y as FragmentWriter's stores do.
namespace bitkiln::cuda {

using StripPair = float[2][4];

// Four lanes get the 16 activations of a row, which are one sector.
BITKILN_INLINE void store_activations(const MultiplyArguments& call, StripPair& outputs,
                                      bool is_present, char* address) {
  const bool takes_second = lane_index() % 2 != 0;
  const u32 first = transposed(activated_pair(call, outputs[0]));
  const u32 second = transposed(activated_pair(call, outputs[1]));
  const u32 received = __shfl_xor_sync(kAllLanes, takes_second ? first : second, 1);
  store_pairs_if(is_present, address, takes_second ? received : first,
                 takes_second ? second : received);
}

// Four lanes get the 32 outputs of a row. The swizzle keeps both accesses free of bank conflicts.
BITKILN_INLINE void store_outputs(const StripPair& outputs, u32 buffer, bool is_present,
                                  char* address) {
  const auto piece_at = [&](u32 row, u32 piece) {
    return buffer + row * 64 + (piece ^ row / 2) * 16;
  };
  const u32 lane = lane_index();
  u32 words[4];
  BITKILN_UNROLL
  for (int i = 0; i < 4; ++i)
    words[i] = pair_of<kOutput>(outputs[i / 2][i % 2 * 2], outputs[i / 2][i % 2 * 2 + 1]);
  store_matrices_transposed(piece_at(lane % 8, lane / 8), words);
  __syncwarp();
  load_shared<16>(words, piece_at(lane / 4, lane % 4));
  store_piece_if(is_present, address, words);
}

// The tile has at most kRows rows.
template <int kRows>
BITKILN_INLINE void write_strip_pairs(const MultiplyArguments& call, const Tile& tile,
                                      const Accumulator& warp) {
  const ChannelTerms terms(call, tile, warp);
  const int lane = lane_index();
  const int first_strip = tile.first_strip + warp.position.first_strip();
  const int channel = first_strip * kStripChannels +
                      (kEpilogue.activates ? lane % 2 * kStripChannels : lane % 4 * 8);
  const int column = kEpilogue.activates ? channel / 2 + lane / 2 % 2 * 4
                     : kPairsGates       ? output_of_paired(channel, call.channels)
                                         : channel;
  const int end = min(call.channels, (tile.first_strip + tile.strips) * kStripChannels);
  const int row = tile.first_row + lane / 4;
  const int rows_left = computed_once(channel < end ? tile.rows - lane / 4 : 0);
  char* y = computed_once(call.y + (kShape.routed ? 0 : row * call.y_pitch) + column * 2);
  int y_rows[kRows / 8];
  BITKILN_UNROLL
  for (int group = 0; group < kRows / 8; ++group) {
    y_rows[group] = !kShape.routed          ? 8 * group
                    : 8 * group < rows_left ? call.routed.sorted[row + 8 * group].route
                                            : 0;
  }
  const u32 buffers = warp.x.base + kShared.outputs + warp.position.warp * 2 * kStripPairBytes;
  BITKILN_UNROLL
  for (int group = 0; group < kRows / 8; ++group) {
    StripPair outputs;
    BITKILN_UNROLL
    for (int i = 0; i < 4 * kWarpStrips; ++i) {
      outputs[i / 4][i % 4] =
          warp.sums[i / 4][4 * group + i % 4] * terms.factors[i / 4][i / 2 % 2] +
          terms.biases[i / 4][i / 2 % 2];
    }
    char* address = y + y_rows[group] * call.y_pitch;
    if constexpr (kEpilogue.activates) {
      store_activations(call, outputs, 8 * group < rows_left, address);
    } else {
      store_outputs(outputs, buffers + group % 2 * kStripPairBytes, 8 * group < rows_left, address);
    }
  }
}

}  // namespace bitkiln::cuda
