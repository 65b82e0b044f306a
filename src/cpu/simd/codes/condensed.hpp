#pragma once

#include <cstdint>

// Binary and ternary codes are packed as 2-bit integers are, and each span's words are then
// *condensed*, a few cache lines at a time. Kernels widen them again into a buffer, and multiply
// that. Only bits of different lines meet, so a Word may be a vector of any length.
//
// The packer includes this file too. Its functions are static, so that no copy with wider
// instructions is shared.
namespace bitkiln::cpu {

constexpr uint32_t kLowerBits = 0x55555555;
constexpr uint32_t kUpperBits = 0xAAAAAAAA;

// Two words of codes become a word of their lower bits and one of their upper bits, or the reverse.
template <class Word>
[[gnu::always_inline]] static inline void exchange_planes(Word& first, Word& second) {
  const Word differences = (first >> 1 ^ second) & kLowerBits;
  first ^= differences << 1;
  second ^= differences;
}

// Only the upper bits are kept.
struct BinaryLines {
  static constexpr int kPlain = 2;
  static constexpr int kCondensed = 1;
};

// Three codes a, b and c take five bits: two fields and a spare bit. If c is below 2, these are a,
// b and c. Otherwise a field of 3 says so, and leaves its own code to the spare bit. Where all
// three codes are 2, both fields are 3.
struct TernaryLines {
  static constexpr int kPlain = 6;
  static constexpr int kCondensed = 5;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): kernels may call no inline function of std::array.
template <class Word>
[[gnu::always_inline]] static inline void condense_lines(Word (&plain)[2], Word (&condensed)[1]) {
  condensed[0] = plain[0] | plain[1] >> 1;
}

template <class Word>
[[gnu::always_inline]] static inline void widen_lines(const Word (&condensed)[1],
                                                      Word (&plain)[2]) {
  plain[0] = condensed[0] & kUpperBits;
  plain[1] = condensed[0] << 1 & kUpperBits;
}

template <class Word>
[[gnu::always_inline]] static inline void condense_lines(Word (&plain)[6], Word (&condensed)[5]) {
  for (int i = 0; i < 6; i += 2) exchange_planes(plain[i], plain[i + 1]);
  const auto [a_low, a_high, b_low, b_high, c_low, c_high] = plain;
  const Word marks_a = c_high & (~a_high | b_high);
  const Word marks_b = c_high & a_high;
  condensed[0] = a_low | marks_a;
  condensed[1] = a_high | marks_a;
  condensed[2] = b_low | marks_b;
  condensed[3] = b_high | marks_b;
  condensed[4] = c_low | (marks_a & a_low) | (marks_b & b_low);
}

template <class Word>
[[gnu::always_inline]] static inline void widen_lines(const Word (&condensed)[5],
                                                      Word (&plain)[6]) {
  const auto [a_low, a_high, b_low, b_high, spare] = condensed;
  const Word marks_a = a_low & a_high;
  const Word marks_b = b_low & b_high;
  plain[0] = a_low & ~(a_high & ~spare);
  plain[1] = a_high & ~(a_low & ~marks_b);
  plain[2] = b_low & ~(b_high & ~spare);
  plain[3] = b_high & ~(b_low & ~marks_a);
  plain[5] = marks_a | marks_b;
  plain[4] = spare & ~plain[5];
  exchange_planes(plain[0], plain[1]);
  exchange_planes(plain[2], plain[3]);
  exchange_planes(plain[4], plain[5]);
}
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace bitkiln::cpu
