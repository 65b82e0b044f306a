#pragma once

#include "cuda/kernels/schedule.cuh"

namespace bitkiln::cuda {

// Integer sums take nearly as long to scale as to make. Left alone, warpgroups stay in step, and
// the tensor cores idle while they all scale. So they start their passes in turns.
class TensorTurns {
 public:
  static constexpr int kWarpgroups = pieces(kShape.team_warps, 4);
  static constexpr bool kTaken = kShape.row_parts() > 1 && kShape.teams == 1 && kWarpgroups > 1 &&
                                 kFormats[0].element == Element::kInteger&& kFormats[0].units() ==
                                     1;

  // Gives the first warpgroup the turn, which comes back to it at the end of each tile.
  static BITKILN_INLINE void open(const Seat& seat) {
    if constexpr (kTaken)
      arrive_threads_if(seat.warp / 4 == kWarpgroups - 1, kFirstBarrier, kTwoWarpgroups);
  }

  BITKILN_INLINE TensorTurns(const Seat& seat, const Tile& tile)
      : own_(kFirstBarrier + seat.warp / 4),
        next_(kFirstBarrier + (seat.warp / 4 + 1) % kWarpgroups),
        none_idles_((kShape.team_warps - 4) * kShape.warp_strips < tile.strips) {}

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
