#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd/kernels.hpp"

// Binary and ternary codes are packed as 2-bit integers are, and each span's words are then
// *condensed*, a few cache lines at a time. Kernels widen them again into a buffer, and multiply
// that. Only bits of different lines meet, so a Word may be a vector of any length.
//
// The packer includes this file too. Its functions are static, so that no copy with wider
// instructions is shared.
namespace bitkiln::cpu {

constexpr ptrdiff_t kLineBytes = 64;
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

// Lines that are too few for a whole group stay as they are.
template <class Word, bool kCondenses, class Lines>
static void convert_lines(int slots, const std::byte* source, std::byte* target) {
  constexpr int kRead = kCondenses ? Lines::kPlain : Lines::kCondensed;
  constexpr int kWritten = kCondenses ? Lines::kCondensed : Lines::kPlain;
  ptrdiff_t left = ptrdiff_t{slots} * kPanel / 4 / kLineBytes;
  for (; left >= Lines::kPlain; left -= Lines::kPlain) {
#pragma GCC unroll 4
    for (size_t at = 0; at < kLineBytes; at += sizeof(Word)) {
      Word read[kRead];
      Word written[kWritten];
#pragma GCC unroll 6
      for (int i = 0; i < kRead; ++i)
        __builtin_memcpy(&read[i], source + i * kLineBytes + at, sizeof(Word));
      if constexpr (kCondenses) {
        condense_lines(read, written);
      } else {
        widen_lines(read, written);
      }
#pragma GCC unroll 6
      for (int i = 0; i < kWritten; ++i)
        __builtin_memcpy(target + i * kLineBytes + at, &written[i], sizeof(Word));
    }
    source += kRead * kLineBytes;
    target += kWritten * kLineBytes;
  }
  for (size_t at = 0; at < static_cast<size_t>(left * kLineBytes); at += sizeof(Word))
    __builtin_memcpy(target + at, source + at, sizeof(Word));
}
// NOLINTEND(modernize-avoid-c-arrays)

template <class Word, bool kCondenses>
static void convert_span(Element element, int slots, const std::byte* source, std::byte* target) {
  if (element == Element::kBinary)
    return convert_lines<Word, kCondenses, BinaryLines>(slots, source, target);
  convert_lines<Word, kCondenses, TernaryLines>(slots, source, target);
}

}  // namespace bitkiln::cpu
