#pragma once

#include "cuda/kernels/linear/tiles.cuh"

namespace bitkiln::cuda {

// Scaling integer sums takes nearly as long as computing them. If all warpgroups scaled at once,
// the tensor cores would idle, so they take turns on them: a ping-pong schedule.
class PingPong {
 public:
  static constexpr int kWarpgroups = pieces(kShape.slice_warps, 4);
  static constexpr bool kTaken = kShape.row_parts() > 1 && kShape.k_slices == 1 &&
                                 kWarpgroups > 1 &&
                                 kFormats[0].element == Element::kInteger&& kFormats[0].units() ==
                                     1;

  // Gives the first warpgroup the turn, which comes back to it at the end of each tile.
  static BITKILN_INLINE void open(const WarpPosition& position) {
    if constexpr (kTaken)
      arrive_threads_if(position.warp / 4 == kWarpgroups - 1, kFirstBarrier, kTwoWarpgroups);
  }

  BITKILN_INLINE PingPong(const WarpPosition& position, const Tile& tile)
      : own_(kFirstBarrier + position.warp / 4),
        next_(kFirstBarrier + (position.warp / 4 + 1) % kWarpgroups),
        none_idles_((kShape.slice_warps - 4) * kShape.warp_strips < tile.strips) {}

  BITKILN_INLINE void await() const {
    if constexpr (kTaken) sync_threads_if(none_idles_, own_, kTwoWarpgroups);
  }

  BITKILN_INLINE void hand_on() const {
    if constexpr (kTaken) arrive_threads_if(none_idles_, next_, kTwoWarpgroups);
  }

 private:
  static constexpr int kFirstBarrier = 2;  // after kStartBarrier and kMathBarrier
  static constexpr int kTwoWarpgroups = 8 * kLanes;

  int own_;
  int next_;
  bool none_idles_;
};

}  // namespace bitkiln::cuda
