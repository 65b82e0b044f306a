#pragma once

#include "cuda/kernels/ptx/real_array.cuh"

// One plane rotation.
namespace bitkiln::cuda {

struct alignas(16) Turn {
  float cos;
  float sin;
  u32 first;
  u32 second;

  // Swapping the two and negating the sine gives the same bits.
  BITKILN_INLINE void apply(float& a, float& b) const {
    const float turned = fmaf(a, cos, b * sin);
    b = fmaf(b, cos, a * -sin);
    a = turned;
  }
};

// sincosf would need a stack for huge angles. 1/π in two parts loses no bit below 10^6 radians.
BITKILN_INLINE void set_angle(Turn& turn, float angle) {
  constexpr float kHigh = 0.318309886183790672;
  constexpr float kLow = 0.318309886183790672 - kHigh;
  const float whole_turns = 2 * rintf(angle * (kHigh / 2));
  sincospif(fmaf(angle, kLow, fmaf(angle, kHigh, -whole_turns)), &turn.sin, &turn.cos);
}

// Entry `index` of the tables, whose members count from `group_start`. If either is outside the
// group, both become its first column.
template <int kGroup, bool kFromAngles = false, Real kAngles = Real::kF32>
BITKILN_INLINE Turn read_turn(const short* pairs, const void* turns, i64 index, u32 group_start) {
  Turn turn;
  const u32 first = pairs[2 * index];
  const u32 second = pairs[2 * index + 1];
  if constexpr (kFromAngles) {
    set_angle(turn, load_real(turns, kAngles, index));
  } else {
    const float2 stored = static_cast<const float2*>(turns)[index];
    turn.cos = stored.x;
    turn.sin = stored.y;
  }
  const bool inside = !kFromAngles || max(first, second) < kGroup;
  turn.first = group_start + (inside ? first : 0);
  turn.second = group_start + (inside ? second : 0);
  return turn;
}

}  // namespace bitkiln::cuda
