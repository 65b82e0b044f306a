#pragma once

#include "cpu/simd/kernels.hpp"
#include "cpu/simd/vector.hpp"
#include "weight/trellis.hpp"

// Decodes what weight/trellis.hpp describes. A lane follows 32 consecutive states of a tile, which
// are the 16 slots of two channels, 8 apart.
namespace bitkiln::cpu::BITKILN_ISA {

// The fp16 number that the 3inst and mcg codebooks make of half of a hash, which comes extended by
// its sign and shifted left by 13. It is always normal.
BITKILN_INLINE F32 hashed_half(I32 shifted) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  constexpr uint32_t kFlipped = (0x3B60 << 13) + kRebias;
  return as<F32>((as<U32>(shifted) & 0x81FFE000) ^ kFlipped);
}

template <Element kCodebook>
BITKILN_INLINE F32 unrounded_trellis_value(U32 state) {
  if constexpr (kCodebook == Element::kTrellisMul1 || kCodebook == Element::kTrellisMul1Half) {
    const U32 hash = state * trellis::kMul1Multiplier;
    constexpr float kStep = 1774 * 0x1p-18F;
    return fma(to_float(sum_of_bytes(hash)), splat(kStep), splat(1024 * kStep - 1329.0F / 128));
  } else {
    const U32 hash = kCodebook == Element::kTrellisMcg
                         ? state * trellis::kMcgMultiplier
                         : state * trellis::k3InstMultiplier + trellis::k3InstIncrement;
    return hashed_half(as<I32>(hash) >> 3) + hashed_half(low_half_times(hash, 1 << 13));
  }
}

template <Element kCodebook>
BITKILN_INLINE F32 trellis_value(U32 state) {
  return from_half(to_half(unrounded_trellis_value<kCodebook>(state)));
}

constexpr int kTrellisLanes = kPanel / 2;

// The word before each lane's first: the last of the lane before, going round the tile.
BITKILN_INLINE U32 preceding_words(const uint32_t* last_words, int lane) {
  const U32 lanes = lane_numbers() + static_cast<uint32_t>(lane);
  const U32 before = (lanes & ~7U) | ((lanes - 1) & 7);
  if constexpr (kLanes >= 8) return as<U32>(permute(load<F32>(last_words + lane), before));
  return as<U32>(gather(reinterpret_cast<const float*>(last_words), as<I32>(before)));
}

// Where the lanes' strings of one chunk lie among a span's words. See cpu/linear/packing.hpp.
template <Element kCodebook>
class TrellisChunk {
 public:
  static constexpr int kHalfBits = kCodebook == Element::kTrellisMul1Half ? 1 : 0;

  // The last bit of a state, counted from the start of its lane's string.
  BITKILN_INLINE static int last_bit(int bits, int state) {
    return (state + 1) * (2 * bits + kHalfBits) / 2 - 1;
  }

  BITKILN_INLINE TrellisChunk(const uint32_t* span, int bits, ptrdiff_t chunk)
      : words_(span + (chunk * bits + chunk / 2 * kHalfBits) * kTrellisLanes),
        last_(words_ + (kHalfBits ? (2 - chunk % 2) * bits : bits - 1) * kTrellisLanes),
        bits_(bits),
        shift_(static_cast<uint32_t>(chunk % 2 * 16)) {}

  BITKILN_INLINE const uint32_t* start() const { return words_; }

  // Only its low half is of use.
  BITKILN_INLINE U32 preceding(int lane) const {
    const U32 words = preceding_words(last_, lane);
    return kHalfBits ? words >> (16 - shift_) : words;
  }

  BITKILN_INLINE U32 word(ptrdiff_t index, int lane) const {
    if (kHalfBits && index == bits_) return load<U32>(last_ + lane) << shift_;
    return load<U32>(words_ + index * kTrellisLanes + lane);
  }

 private:
  const uint32_t* words_;
  const uint32_t* last_;
  int bits_;
  uint32_t shift_;
};

// SpanKernel::multiply for one row, which has the same bits as it would among others.
void multiply_trellis_row(Element codebook, const SpanProduct& product);

// Fills values[slot][kWidth] for the channels from `channel`.
template <Element kCodebook, int kWidth>
void decode_trellis(const SpanProduct& product, int channel, float* values) {
  constexpr int kRun = kLanes < 8 ? kLanes : 8;  // lanes whose channels are consecutive
  const int bits = product.bits;
  const int chunks = product.slots / kChunk;
  const auto* words = reinterpret_cast<const uint32_t*>(product.codes);
  using Chunk = TrellisChunk<kCodebook>;
  for (int lane = 0; lane < kWidth / 2; lane += kLanes) {
    const int panel_lane = channel / 2 + lane;
    // Each chunk's words, and the one before them. Chunks go innermost below, as they shift alike.
    U32 strings[9][kSpan / kChunk];
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Chunk own(words, bits, chunk);
      strings[0][chunk] = own.preceding(panel_lane);
      for (int i = 0; i < bits + Chunk::kHalfBits; ++i) {
        strings[i + 1][chunk] = own.word(i, panel_lane);
      }
    }
    for (int state = 0; state < 32; ++state) {
      const int last_bit = Chunk::last_bit(bits, state);
      const U32* low = strings[last_bit / 32 + 1];
      const U32* high = strings[last_bit / 32];
      const U32 down = splat(static_cast<uint32_t>(31 - last_bit % 32));
      const U32 up = splat(static_cast<uint32_t>(last_bit % 32));
      const int slot = 2 * (state / 8) + state % 2 + 8 * (state / 2 % 2);
      float* first =
          values + ptrdiff_t{slot} * kWidth + (lane / 8 * 16 + lane % 8 + state / 4 % 2 * 8);
      for (int chunk = 0; chunk < chunks; ++chunk, first += ptrdiff_t{kChunk} * kWidth) {
        const U32 window = low[chunk] >> down | high[chunk] << 1 << up;
        const F32 value = trellis_value<kCodebook>(window & 0xFFFF);
        BITKILN_UNROLL
        for (ptrdiff_t run = 0; run < kLanes; run += kRun) {
          __builtin_memcpy(first + 2 * run, reinterpret_cast<const float*>(&value) + run,
                           kRun * sizeof(float));
        }
      }
    }
  }
}

}  // namespace bitkiln::cpu::BITKILN_ISA
