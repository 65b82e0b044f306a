#pragma once

#include <cstdint>

namespace bitkiln {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Field `index` of a stream of `bits`-wide fields, least significant first. A field may straddle
// two words; `stride` is the distance between the stream's words.
inline uint32_t get_field(const uint32_t* words, int bits, int64_t index, int64_t stride = 1) {
  const int64_t position = index * bits;
  const uint32_t* word = words + (position >> 5) * stride;
  const int shift = static_cast<int>(position & 31);
  uint32_t field = word[0] >> shift;
  if (shift + bits > 32) field |= word[stride] << (32 - shift);
  return field & ((1U << bits) - 1);
}

// The inverse of get_field, for a field that still holds zero.
inline void put_field(uint32_t* words, int bits, int64_t index, uint32_t field,
                      int64_t stride = 1) {
  const int64_t position = index * bits;
  uint32_t* word = words + (position >> 5) * stride;
  const int shift = static_cast<int>(position & 31);
  word[0] |= field << shift;
  if (shift + bits > 32) word[stride] |= field >> (32 - shift);
}

}  // namespace bitkiln
