#pragma once

#include "cuda/kernels/codes/lane_record.cuh"

namespace bitkiln::cuda {

// EXL3: each weight is a hash of the last 16 bits of its tile's stream. Gives fp16.
template <RecordFormat kFormat>
struct TrellisCodes {
  using Half = Float16<Real::kF16>;
  static constexpr int kStepBits = 4 * kFormat.pair_bits();
  static constexpr Element kCodebook = codebook_of(kFormat.element);

  static BITKILN_INLINE u32 state(const LaneRecord<kFormat>& record, int step, int index) {
    const int first = step * kStepBits;
    const int position = kStepBits - (index + 1) * kFormat.pair_bits() / 2;
    if (position + 16 <= kStepBits) return take_bits(record.codes, first + position, 16);
    constexpr int kPart = kStepBits < 16 ? kStepBits : 16;
    u32 seam = take_bits(record.codes, first + kStepBits - kPart, kPart) |
               take_bits(record.earlier[0], first, kPart) << kPart;
    if constexpr (kPart < 16) seam |= take_bits(record.earlier[1], first, kPart) << 2 * kPart;
    return seam >> (position - (kStepBits - kPart)) & 0xFFFF;
  }

  static BITKILN_INLINE u32 hash(u32 state) {
    if constexpr (kCodebook == Element::kTrellisMul1) {
      return add_bytes(state * 0x83DCD12DU, 0x6400);
    }
    const u32 mixed =
        kCodebook == Element::kTrellisMcg ? state * 0xCBAC1FEDU : state * 89226354U + 64248484U;
    return mask_and_flip(mixed, 0x8FFF8FFF, 0x3B603B60);
  }

  static BITKILN_INLINE u32 decode(const LaneRecord<kFormat>& record, int pair) {
    const int index = pair % 2 * 4 + pair / 2 % 2 * 2;
    return values(state(record, pair / 4, index), state(record, pair / 4, index + 1));
  }

  static BITKILN_INLINE u32 values(u32 first_state, u32 second_state) {
    const u32 first = hash(first_state);
    const u32 second = hash(second_state);
    if constexpr (kCodebook == Element::kTrellisMul1) {
      return pair_fma<Real::kF16>(pick_bytes(first, second, 0x5410), twice(0x1EEE), twice(0xC931));
    }
    // The integer unit is the busier one, so each sum is made before the two are paired.
    const auto sum = [](u32 halves) {
      return Half::add(repeat_half(halves, 0), repeat_half(halves, 1));
    };
    return pick_bytes(sum(first), sum(second), 0x5410);
  }
};

}  // namespace bitkiln::cuda
