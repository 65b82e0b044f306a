// One row times trellis codes. Each width cuts out its states with constant shifts, and then each
// codebook hashes and multiplies them.
#include "cpu/simd/codes/trellis.hpp"
#include "cpu/simd/tile.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

// The states of a lane's two channels for each slot, with other bits above them.
using States = U32[kSpan][2];

// Fills in `slots` slots from slot `first` of the span on. Every codebook of whole widths has the
// same layout.
template <Element kCodebook, int kBits>
void cut_states(const uint32_t* span, int first, int slots, int lane, States& states) {
  using Chunk = TrellisChunk<kCodebook>;
  constexpr int kWords = kBits + Chunk::kHalfBits;
  for (int done = 0; done < slots; done += kChunk) {
    const Chunk chunk(span, kBits, (first + done) / kChunk);
    if (lane == 0) {
      prefetch_lines<4 * kWords * kTrellisLanes>(
          reinterpret_cast<const std::byte*>(chunk.start()) + kPrefetchDistance, true);
    }
    U32 words[1 + kWords] = {chunk.preceding(lane)};
    BITKILN_UNROLL
    for (int i = 0; i < kWords; ++i) words[1 + i] = chunk.word(i, lane);
    U32(*own)[2] = states + done;
    BITKILN_UNROLL
    for (int state = 0; state < 2 * kChunk; ++state) {
      const int last_bit = Chunk::last_bit(kBits, state);
      const int down = 31 - last_bit % 32;
      U32 window = words[1 + last_bit / 32] >> down;
      if (down > 16) window |= words[last_bit / 32] << (32 - down);
      own[2 * (state / 8) + state % 2 + 8 * (state / 2 % 2)][state / 4 % 2] = window;
    }
  }
}

using CutStates = decltype(&cut_states<Element::kTrellisMul1, 1>);

template <Element kCodebook, int kBits>
CutStates cutter_for(int bits) {
  if constexpr (kBits > 1) {
    if (bits < kBits) return cutter_for<kCodebook, kBits - 1>(bits);
  }
  return cut_states<kCodebook, kBits>;
}

template <Element kCodebook>
void multiply_states(const SpanProduct& shared, CutStates cut) {
  constexpr int kRun = min(kLanes, 8);  // lanes whose channels are consecutive
  const SpanProduct product = shared;   // which the stores below cannot alias
  const auto* words = reinterpret_cast<const uint32_t*>(product.codes);
  for (int first = 0, unit = 0; first < product.slots; first += product.unit, ++unit) {
    alignas(64) float by_channel[kPanel];
    _Pragma("GCC unroll 1") for (int lane = 0; lane < kTrellisLanes; lane += kLanes) {
      States states;
      cut(words, first, product.unit, lane, states);
      F32 sums[2] = {};
      _Pragma("GCC unroll 2") for (ptrdiff_t slot = 0; slot < product.unit; ++slot) {
        const F32 x = splat(load<float>(product.x + first + slot));
        sums[0] = fma(trellis_value<kCodebook>(states[slot][0] & 0xFFFF), x, sums[0]);
        sums[1] = fma(trellis_value<kCodebook>(states[slot][1] & 0xFFFF), x, sums[1]);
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

}  // namespace

void multiply_trellis_row(Element codebook, const SpanProduct& product) {
  using enum Element;
  const CutStates cut =
      codebook == kTrellisMul1Half
          ? cutter_for<kTrellisMul1Half, trellis::kMostBitsWithAHalf>(product.bits)
          : cutter_for<kTrellisMul1, 8>(product.bits);
  if (codebook == kTrellis3Inst) return multiply_states<kTrellis3Inst>(product, cut);
  if (codebook == kTrellisMcg) return multiply_states<kTrellisMcg>(product, cut);
  multiply_states<kTrellisMul1>(product, cut);
}

}  // namespace bitkiln::cpu::BITKILN_ISA
