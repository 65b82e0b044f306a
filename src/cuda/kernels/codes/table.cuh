#pragma once

#include "cuda/kernels/codes/integer.cuh"

namespace bitkiln::cuda {

// A byte permutation looks four codes up at once among eight bytes. So each byte of a value takes
// one for either half of the table, and a third to choose between them. The packer gives each pair
// a byte, so a kernel with room for it can instead keep all 256 results in shared memory.
template <RecordFormat kFormat, Real kType>
struct TableCodes {
  using Bytes = IntegerCodes<kType, 8>;
  static constexpr bool kOfBytes = kFormat.table.of_bytes;
  static constexpr int kExponent = kOfBytes ? Bytes::kExponent : kFormat.table.exponent;

  // The value times 2^kExponent.
  static BITKILN_INLINE u32 decode(const u32* words, int pair) {
    const u32 word = words[pair / 4];
    const int shift = pair / 2 % 2 * 16;
    const u32 indices = (word & 0x77777777) >> shift;
    const u32 choices = mask_and_flip(word >> 1, 0x44444444, 0x32103210) >> shift;
    const u32 low = look_up<0>(indices, choices);
    if constexpr (kOfBytes) {
      const u32 raised = pick_bytes(low, 0, 0x4140 + pair % 2 * 0x202);
      return pair_fma<kType>(raised, Bytes::multiplier(0), Bytes::addend(0, 128));
    }
    return pick_bytes(low, look_up<1>(indices, choices), 0x5140 + pair % 2 * 0x2222);
  }

 private:
  template <int kWord>
  static constexpr u32 kPlanes =
      kType == Real::kF16 ? kFormat.table.halves[kWord] : kFormat.table.bfloats[kWord];

  template <int kPlane>
  static BITKILN_INLINE u32 look_up(u32 indices, u32 choices) {
    return look_up_bytes(look_up_bytes(kPlanes<4 * kPlane>, kPlanes<4 * kPlane + 1>, indices),
                         look_up_bytes(kPlanes<4 * kPlane + 2>, kPlanes<4 * kPlane + 3>, indices),
                         choices);
  }
};

}  // namespace bitkiln::cuda
