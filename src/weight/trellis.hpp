#pragma once

#include <cstdint>

#include "base/dtype.hpp"
#include "weight/element.hpp"

// EXL3's trellis codes. A tile of 16 channels by 16 columns is a circular string of 256 · bits
// bits. Each weight is a hash of the 16 bits that end where its own code ends.
namespace bitkiln::trellis {

constexpr int kTileSide = 16;
constexpr int kTileStates = kTileSide * kTileSide;

constexpr uint32_t k3InstMultiplier = 89226354;
constexpr uint32_t k3InstIncrement = 64248484;
constexpr uint32_t kMcgMultiplier = 0xCBAC1FED;
constexpr uint32_t kMul1Multiplier = 0x83DCD12D;

// With half a bit more, exllamav3 has widths of 1.5, 2.5 and 3.5.
constexpr int kMostBitsWithAHalf = 3;

// These take a width as pair_bits() gives it. If that is odd, each odd state has the longer code.
constexpr int tile_words(int pair_bits) { return kTileStates / 2 * pair_bits / 32; }
constexpr int end_of_code(int pair_bits, int index) { return (index + 1) * pair_bits / 2; }

// The string runs from bit 31 of word 0 down, and the first states wrap round to its end.
constexpr uint16_t state(const uint32_t* tile, int pair_bits, int index) {
  const int end = end_of_code(pair_bits, index);
  const int last = (end - 1) / 32;
  const int previous = (last == 0 ? tile_words(pair_bits) : last) - 1;
  const uint64_t window = uint64_t{tile[previous]} << 32 | tile[last];
  return static_cast<uint16_t>(window >> ((last + 1) * 32 - end));
}

// Where a state's weight lies in its tile. This is a tensor core's order: 8 weights to a lane.
constexpr int column_of(int index) { return 2 * (index / 8 % 4) + index % 2 + 8 * (index / 2 % 2); }
constexpr int channel_of(int index) { return index / 32 + 8 * (index / 4 % 2); }

// The result is an fp16 number.
inline float value(Element codebook, uint16_t state) {
  if (codebook == Element::kTrellisMul1) {
    const uint32_t hash = state * kMul1Multiplier;
    const uint32_t sum = (hash & 255) + (hash >> 8 & 255) + (hash >> 16 & 255) + (hash >> 24);
    // Exact in fp32, so this rounds once, as a fused multiply-add in fp16 does.
    return round_to_half(static_cast<float>(1024 + sum) * half_to_float(0x1EEE) +
                         half_to_float(0xC931));
  }
  const uint32_t hash = codebook == Element::kTrellisMcg
                            ? state * kMcgMultiplier
                            : state * k3InstMultiplier + k3InstIncrement;
  const uint32_t halves = (hash & 0x8FFF8FFF) ^ 0x3B603B60;
  return round_to_half(half_to_float(halves & 0xFFFF) + half_to_float(halves >> 16));
}

}  // namespace bitkiln::trellis
