#include "cpu/linear/condensed_codes.hpp"

#include "cpu/simd/codes/condensed.hpp"

namespace bitkiln::cpu {
namespace {

using QuarterLine = uint32_t __attribute__((vector_size(kLineBytes / 4)));

template <class Lines>
int64_t condensed_lines(int slots) {
  const int64_t lines = two_bit_bytes(slots) / kLineBytes;
  return lines / Lines::kPlain * Lines::kCondensed + lines % Lines::kPlain;
}

}  // namespace

int64_t condensed_bytes(Element element, int slots) {
  return kLineBytes * (element == Element::kBinary ? condensed_lines<BinaryLines>(slots)
                                                   : condensed_lines<TernaryLines>(slots));
}

void condense_span(Element element, int slots, const std::byte* plain, std::byte* condensed) {
  convert_span<QuarterLine, true>(element, slots, plain, condensed);
}

void widen_span(Element element, int slots, const std::byte* condensed, std::byte* plain) {
  convert_span<QuarterLine, false>(element, slots, condensed, plain);
}

}  // namespace bitkiln::cpu
