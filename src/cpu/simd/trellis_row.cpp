// One row times trellis codes, decoded in registers. Each width has its own constant shifts.
#include "cpu/simd/codes/trellis.hpp"
#include "cpu/simd/tile.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

// Adds one chunk's products to the sums of a lane's two channels, in the order of the slots.
template <Element kCodebook, int kBits>
BITKILN_INLINE void add_chunk(const TrellisChunk<kCodebook>& chunk, int lane, const uint32_t* x,
                              F32 (&sums)[2]) {
  const U32 preceding = chunk.preceding(lane);
  const auto word = [&](ptrdiff_t index) __attribute__((always_inline)) {
    return index < 0 ? preceding : chunk.word(index, lane);
  };
  BITKILN_UNROLL
  for (int i = 0; i < 2 * kChunk; ++i) {
    const int slot = i / 2;
    const int state = slot % 8 / 2 * 8 + i % 2 * 4 + slot / 8 * 2 + slot % 2;
    const int last_bit = TrellisChunk<kCodebook>::last_bit(kBits, state);
    const int down = 31 - last_bit % 32;
    U32 window = word(last_bit / 32) >> down;
    if (down > 16) window |= word(last_bit / 32 - 1) << 1 << (31 - down);
    const F32 value = trellis_value<kCodebook>(window & 0xFFFF);
    sums[i % 2] = fma(value, splat(load<float>(x + slot)), sums[i % 2]);
    obscure(sums[i % 2]);  // or else the compiler decodes first, and runs out of registers
  }
}

template <Element kCodebook, int kBits>
void multiply_row(const SpanProduct& shared) {
  constexpr int kRun = min(kLanes, 8);  // lanes whose channels are consecutive
  constexpr int kChunkWords = (kBits + TrellisChunk<kCodebook>::kHalfBits) * kTrellisLanes;
  const SpanProduct product = shared;  // which the stores below cannot alias
  const auto* words = reinterpret_cast<const uint32_t*>(product.codes);
  for (int first = 0, unit = 0; first < product.slots; first += product.unit, ++unit) {
    alignas(64) float by_channel[kPanel];
    _Pragma("GCC unroll 1") for (int lane = 0; lane < kTrellisLanes; lane += kLanes) {
      F32 sums[2] = {};
      for (int slot = first; slot < first + product.unit; slot += kChunk) {
        const TrellisChunk<kCodebook> chunk(words, kBits, slot / kChunk);
        if (lane == 0) {
          prefetch_lines<4 * kChunkWords>(
              reinterpret_cast<const std::byte*>(chunk.start()) + kPrefetchDistance, true);
        }
        add_chunk<kCodebook, kBits>(chunk, lane, product.x + slot, sums);
      }
      float lanes[2][kLanes];
      store(lanes[0], sums[0]);
      store(lanes[1], sums[1]);
      for (int run = 0; run < kLanes; run += kRun) {
        float* channels = by_channel + ((lane + run) / 8 * 16 + (lane + run) % 8);
        __builtin_memcpy(channels, lanes[0] + run, kRun * sizeof(float));
        __builtin_memcpy(channels + 8, lanes[1] + run, kRun * sizeof(float));
      }
    }
    for (int c = 0; c < kPanel; c += kLanes) {
      add_unit<false>(load<F32>(by_channel + c), product.terms[unit],
                      load<F32>(product.scales + (unit * kPanel + c)), F32{}, product.sums + c);
    }
  }
}

template <Element kCodebook, int kBits = 8>
BITKILN_INLINE void multiply_any_width(const SpanProduct& product) {
  if constexpr (kBits > 1) {
    if (product.bits < kBits) return multiply_any_width<kCodebook, kBits - 1>(product);
  }
  multiply_row<kCodebook, kBits>(product);
}

}  // namespace

void multiply_trellis_row(Element codebook, const SpanProduct& product) {
  if (codebook == Element::kTrellisMcg) return multiply_any_width<Element::kTrellisMcg>(product);
  if (codebook == Element::kTrellisMul1) return multiply_any_width<Element::kTrellisMul1>(product);
  if (codebook == Element::kTrellisMul1Half) {
    return multiply_any_width<Element::kTrellisMul1Half, trellis::kMostBitsWithAHalf>(product);
  }
  multiply_any_width<Element::kTrellis3Inst>(product);
}

}  // namespace bitkiln::cpu::BITKILN_ISA
