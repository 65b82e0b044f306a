#pragma once

#include "cuda/kernels/linear/epilogue.cuh"

// The epilogue, which turns finished sums into y.
namespace bitkiln::cuda {

using FirstDecoder = DecoderOf<kFormats[0], kShape.scaling>;

static_assert(!kShape.stages_outputs || !(kPairsGates || kEpilogue.activates));
static_assert(!kEpilogue.activates || kPairsGates != kEpilogue.alternates);

// Which entry of the bias, and of the other tables for each output, a packed channel has.
BITKILN_INLINE int output_of(const MultiplyArguments& call, int channel) {
  channel = min(channel, call.channels - 1);
  return kPairsGates ? output_of_paired(channel, call.channels) : channel;
}

// Calls body(strip, row, channel) for the lane's two channels of each of its warp's strips. A
// channel past the end stands in for the last one.
template <class Body>
BITKILN_INLINE void for_each_channel(const MultiplyArguments& call, const Tile& tile,
                                     const WarpPosition& position, Body body) {
  const int first = (tile.first_strip + position.first_strip()) * kStripChannels + lane_index() / 4;
  BITKILN_UNROLL
  for (int i = 0; i < 2 * kWarpStrips; ++i) body(i / 2, i % 2, output_of(call, first + 8 * i));
}

BITKILN_INLINE i64 bias_index(const MultiplyArguments& call, const Tile& tile, int channel) {
  return i64{tile.expert} * call.channels + channel;
}

// Prefetches into L1 what ChannelTerms will read.
BITKILN_INLINE void prefetch_for_writer(const MultiplyArguments& call, const Tile& tile,
                                        const WarpPosition& position) {
  const int channel = output_of(call, (tile.first_strip + position.first_strip()) * kStripChannels +
                                          lane_index() * kWarpStrips / 2);
  if (call.channel_factors != nullptr)
    prefetch_line(tile.own(call, call.channel_factors) + channel);
  if (call.bias != nullptr)
    prefetch_line(address_of(call.bias, call.bias_type, bias_index(call, tile, channel)));
  if constexpr (kShape.routed)
    prefetch_line(call.routed.sorted + tile.first_row + lane_index() * tile.rows / kLanes);
}

// The factors and biases that turn the sums of the lane's channels into outputs.
struct ChannelTerms {
  float factors[kWarpStrips][2];
  float biases[kWarpStrips][2] = {};

  BITKILN_INLINE ChannelTerms(const MultiplyArguments& call, const Tile& tile,
                              const Accumulator& warp) {
    for_each_channel(call, tile, warp.position, [&](int strip, int row, int channel) {
      // The reciprocal of a power of two mirrors its exponent.
      const float undo =
          float_from_bits(0x7F000000 - __float_as_uint(warp.normalizers[strip][row]));
      factors[strip][row] = kShape.byte_operands ? 1 : FirstDecoder::kGain * undo;
    });
    if (call.channel_factors != nullptr) {
      for_each_channel(call, tile, warp.position, [&](int strip, int row, int channel) {
        factors[strip][row] *= __ldg(tile.own(call, call.channel_factors) + channel);
      });
    }
    if (call.bias != nullptr) {
      for_each_channel(call, tile, warp.position, [&](int strip, int row, int channel) {
        biases[strip][row] = load_real(call.bias, call.bias_type, bias_index(call, tile, channel));
      });
    }
  }
};

BITKILN_INLINE u32 output_pair(const float* sums, float factor, float bias) {
  return pair_of<kOutput>(sums[0] * factor + bias, sums[1] * factor + bias);
}

// Hands a warp's outputs to TMA, which writes them while the next tile is multiplied.
BITKILN_INLINE void write_through_shared(const MultiplyArguments& call, const Tile& tile,
                                         const Accumulator& warp) {
  if (warp.position.first_strip() >= tile.strips) return;
  constexpr u32 kRowBytes = kWarpStrips * kStripChannels * 2;
  const ChannelTerms terms(call, tile, warp);
  const int lane = lane_index();
  const u32 buffer = warp.x.base + kShared.outputs + warp.position.warp * kShape.rows * kRowBytes;
  await_box_stores();
  __syncwarp();
  BITKILN_UNROLL
  for (int strip = 0; strip < kWarpStrips; ++strip) {
    const u32 offset = (lane / 16 * 8 + lane % 8) * kRowBytes + (2 * strip + lane / 8 % 2) * 16;
    const u32 swizzled = buffer + (offset ^ offset / 128 % (kRowBytes / 16) * 16);
    BITKILN_UNROLL
    for (int group = 0; group < kRowGroups; group += 2) {
      u32 matrices[4];
      BITKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        matrices[i] = output_pair(warp.sums[strip] + 4 * group + 2 * i, terms.factors[strip][i % 2],
                                  terms.biases[strip][i % 2]);
      }
      store_matrices_transposed(swizzled + 8 * group * kRowBytes, matrices);
    }
  }
  fence_async_proxy();
  __syncwarp();
  if (lane == 0) {
    store_box(call.y_map, (tile.first_strip + warp.position.first_strip()) * kStripChannels,
              tile.first_row, buffer);
  }
}

// A route without an expert gives zeros. One with an unknown expert gives NaN, as the host cannot
// look at the ids without waiting for them.
BITKILN_INLINE void fill_unrouted(const MultiplyArguments& call, int warp) {
  const RoutedTiles& routed = call.routed;
  const auto fill = [&](const SortedRoute& unrouted) {
    await_previous_kernel_if_any();
    for (int i = lane_index(); i < routed.outputs; i += kLanes) {
      routed.final_y[i64{unrouted.route} * routed.outputs + i] =
          unrouted.expert == kNoExpert ? 0 : 0x7FFF;
    }
  };
  if constexpr (kShape.reads_ids) {
    if (warp > 0 || blockIdx.x > 0) return;
    const SortedRoute own{static_cast<int>(blockIdx.y), call.listed.expert_of(blockIdx.y)};
    if (own.expert < 0) fill(own);
  } else {
    BITKILN_ROLLED
    for (int row = routed.counts->with_expert + warp * gridDim.x + blockIdx.x; row < call.rows;
         row += kShape.math_warps() * gridDim.x) {
      fill(routed.sorted[row]);
    }
  }
}

// Writes fragments straight from registers.
struct FragmentWriter : ChannelTerms {
  static constexpr int kStripOutputs = kPairsGates || kEpilogue.activates ? 8 : kStripChannels;
  // If registers allow, the residual is loaded before the main loop.
  static constexpr bool kLoadsResidualEarly = kEpilogue.adds_residual && kShape.rounds() <= 2;

  const Tile& tile;
  int first_strip;  // of the warp, within the tile
  char* y;
  int rows_left;
  int channels_left;
  bool odd_lane;
  int routes[kRowGroups];  // if routed: the row of y for the lane's row of each group
  ResidualFragment residuals[kShape.rounds()];

  BITKILN_INLINE FragmentWriter(const MultiplyArguments& call, const Tile& tile,
                                const Accumulator& warp)
      : ChannelTerms(call, tile, warp), tile(tile), first_strip(warp.position.first_strip()) {
    const int lane = lane_index();
    const int row = tile.first_row + lane / 4;
    const int strip = tile.first_strip + first_strip;
    const int channel = strip * kStripChannels + lane % 2 * 8 + lane / 2 % 2 * 4;
    const int end = min(call.channels, (tile.first_strip + tile.strips) * kStripChannels);
    const int column = kEpilogue.activates ? strip * kStripOutputs + lane % 4 * 2
                       : kPairsGates       ? output_of_paired(channel, call.channels)
                                           : channel;
    y = computed_once(call.y + (kShape.routed ? 0 : row * call.y_pitch) + column * 2);
    rows_left = computed_once(tile.rows - lane / 4);
    BITKILN_UNROLL
    for (int group = 0; kShape.routed && group < kRowGroups; ++group) {
      routes[group] = 8 * group < rows_left ? call.routed.sorted[row + 8 * group].route : 0;
    }
    channels_left = computed_once(end - channel);
    odd_lane = computed_once(lane % 2) != 0;
    if constexpr (kLoadsResidualEarly) {
      BITKILN_UNROLL
      for (int round = 0; round < kShape.rounds(); ++round)
        residuals[round] = residual_of(call, round * kShape.k_slices + warp.position.slice);
      await_previous_kernel_if_any();
      BITKILN_UNROLL
      for (ResidualFragment& residual : residuals) residual.load(call);
    }
  }

  // Writes fragment `first + offset`, where `first` is a constant and offset < kShape.k_slices. A
  // transposition and one exchange give four lanes the 32 bytes of a row: a whole sector.
  BITKILN_INLINE void write(const MultiplyArguments& call, int first, int offset,
                            const float (&sums)[4]) const {
    const int last = min(first + kShape.k_slices, kShape.warp_fragments()) - 1;
    const u32 fragment = first + offset;
    const int strip =
        first / kRowGroups == last / kRowGroups ? first / kRowGroups : fragment / kRowGroups;
    const int group = fragment - strip * kRowGroups;
    float outputs[4] = {sums[0], sums[1], sums[2], sums[3]};
    if constexpr (kEpilogue.scales_rows) scale_rows(min(group, kRowGroups - 1), outputs);
    BITKILN_UNROLL
    for (int row = 0; row < 2; ++row) {
      float factor = factors[first / kRowGroups][row];
      float bias = biases[first / kRowGroups][row];
      BITKILN_UNROLL
      for (int later = first / kRowGroups + 1; later <= last / kRowGroups; ++later) {
        factor = strip == later ? factors[later][row] : factor;
        bias = strip == later ? biases[later][row] : bias;
      }
      outputs[2 * row] = outputs[2 * row] * factor + bias;
      outputs[2 * row + 1] = outputs[2 * row + 1] * factor + bias;
    }
    if constexpr (kLoadsResidualEarly) {
      residuals[first / kShape.k_slices].add(call, outputs);
    } else if constexpr (kEpilogue.adds_residual) {
      ResidualFragment residual = residual_of(call, fragment);
      await_previous_kernel_if_any();
      residual.load(call);
      residual.add(call, outputs);
    }
    const bool is_present =
        fragment <= last && 8 * group < rows_left && strip * kStripChannels < channels_left;
    char* address = y + (kShape.routed ? routes[first % kRowGroups] : 8 * group) * call.y_pitch +
                    strip * kStripOutputs * 2;
    if constexpr (kEpilogue.activates) {
      store_pair_if(is_present, address, transposed(activated_pair(call, outputs)));
    } else {
      const u32 low = transposed(pair_of<kOutput>(outputs[0], outputs[1]));
      const u32 high = transposed(pair_of<kOutput>(outputs[2], outputs[3]));
      const u32 received = __shfl_xor_sync(kAllLanes, odd_lane ? low : high, 1);
      store_pairs_if(is_present, address, odd_lane ? received : low, odd_lane ? high : received);
    }
  }

 private:
  BITKILN_INLINE ResidualFragment residual_of(const MultiplyArguments& call, u32 fragment) const {
    const bool exists = fragment < kShape.warp_fragments();
    return {call, tile, exists ? first_strip + int(fragment / kRowGroups) : tile.strips,
            int(fragment % kRowGroups)};
  }
};

}  // namespace bitkiln::cuda
