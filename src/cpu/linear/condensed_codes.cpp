#include "cpu/linear/condensed_codes.hpp"

#include <cstring>

#include "cpu/simd/codes/condensed.hpp"

namespace bitkiln::cpu {
namespace {

constexpr ptrdiff_t kLineBytes = 64;
using QuarterLine = uint32_t __attribute__((vector_size(kLineBytes / 4)));

int plain_lines(int slots) { return static_cast<int>(two_bit_bytes(slots) / kLineBytes); }

template <class Lines>
int64_t condensed_lines(int slots) {
  const int lines = plain_lines(slots);
  return lines / Lines::kPlain * Lines::kCondensed + lines % Lines::kPlain;
}

template <class Lines, bool kCondenses>
void convert_lines(int slots, const std::byte* source, std::byte* target) {
  constexpr int kRead = kCondenses ? Lines::kPlain : Lines::kCondensed;
  constexpr int kWritten = kCondenses ? Lines::kCondensed : Lines::kPlain;
  int left = plain_lines(slots);
  for (; left >= Lines::kPlain; left -= Lines::kPlain) {
    for (size_t at = 0; at < kLineBytes; at += sizeof(QuarterLine)) {
      // NOLINTBEGIN(modernize-avoid-c-arrays): as the kernels have them.
      QuarterLine read[kRead];
      QuarterLine written[kWritten];
      // NOLINTEND(modernize-avoid-c-arrays)
      for (int i = 0; i < kRead; ++i)
        std::memcpy(&read[i], source + i * kLineBytes + at, sizeof(QuarterLine));
      if constexpr (kCondenses) {
        condense_lines(read, written);
      } else {
        widen_lines(read, written);
      }
      for (int i = 0; i < kWritten; ++i)
        std::memcpy(target + i * kLineBytes + at, &written[i], sizeof(QuarterLine));
    }
    source += kRead * kLineBytes;
    target += kWritten * kLineBytes;
  }
  std::memcpy(target, source, left * kLineBytes);
}

}  // namespace

int64_t condensed_bytes(Element element, int slots) {
  return kLineBytes * (element == Element::kBinary ? condensed_lines<BinaryLines>(slots)
                                                   : condensed_lines<TernaryLines>(slots));
}

void condense_span(Element element, int slots, const std::byte* plain, std::byte* condensed) {
  if (element == Element::kBinary) return convert_lines<BinaryLines, true>(slots, plain, condensed);
  convert_lines<TernaryLines, true>(slots, plain, condensed);
}

void widen_span(Element element, int slots, const std::byte* condensed, std::byte* plain) {
  if (element == Element::kBinary)
    return convert_lines<BinaryLines, false>(slots, condensed, plain);
  convert_lines<TernaryLines, false>(slots, condensed, plain);
}

}  // namespace bitkiln::cpu
