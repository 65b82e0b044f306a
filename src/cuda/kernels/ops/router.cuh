#pragma once

#include "cuda/kernels/ptx/ptx.cuh"

namespace bitkiln::cuda {

// Gives a warp one token's experts, best first. That takes about 40 cycles each, which is less than
// a kernel's launch, so every warp that needs them ranks them for itself.
template <Real kType, int kExperts>
class ExpertRanking {
 public:
  struct Entry {
    int expert;
    float logit;
  };

  BITKILN_INLINE explicit ExpertRanking(const unsigned short* logits) {
    BITKILN_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const u32 expert = i * kLanes + lane_index();
      keys_[i] = expert < kExperts ? ordered(logits[expert]) << 16 | (0xFFFF - expert) : 0;
    }
  }

  BITKILN_INLINE Entry next() {
    u32 best = 0;
    BITKILN_UNROLL
    for (const u32 key : keys_) best = max(best, key);
    best = __reduce_max_sync(kAllLanes, best);
    BITKILN_UNROLL
    for (u32& key : keys_) key = key == best ? 0 : key;
    return {static_cast<int>(0xFFFF - (best & 0xFFFF)), logit_of(best)};
  }

  // The sum of exp(logit - largest) over the experts that next() has yet to give.
  BITKILN_INLINE float remaining_mass(float largest) const {
    float mass = 0;
    BITKILN_UNROLL
    for (const u32 key : keys_) mass += key == 0 ? 0 : __expf(logit_of(key) - largest);
    return warp_sum(mass);
  }

 private:
  static_assert(kExperts < 0xFFFF);
  static constexpr int kKeys = pieces(kExperts, kLanes);

  // As integers, these are in the order of the numbers, and both zeros are equal.
  static BITKILN_INLINE u32 ordered(u32 bits) {
    return bits >= 0x8000 ? 0x10000 - bits : bits + 0x8000;
  }

  static BITKILN_INLINE float logit_of(u32 key) {
    const u32 rank = key >> 16;
    return float_of_half<kType>(rank >= 0x8000 ? rank - 0x8000 : 0x10000 - rank, 0);
  }

  u32 keys_[kKeys];  // the logit above the inverted index; 0 once it has been given
};

}  // namespace bitkiln::cuda
