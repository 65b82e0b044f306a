#include "cuda/linear/nibble_order.hpp"

#include <cstring>

namespace bitkiln::cuda {
namespace {

// Exchanges the bits of `mask` with those that are `distance` higher.
constexpr u32 swap_bits(u32 word, u32 mask, int distance) {
  const u32 differences = (word ^ word >> distance) & mask;
  return word ^ differences ^ differences << distance;
}

template <class Change>
void change_words(std::byte* codes, const Change& change) {
  for (int at = 0; at < kNibbleCodeBytes; at += 4) {
    u32 word = 0;
    std::memcpy(&word, codes + at, 4);
    word = change(word);
    std::memcpy(codes + at, &word, 4);
  }
}

}  // namespace

void reorder_nibbles(Element element, std::byte* codes) {
  if (element == Element::kTable) {
    change_words(codes,
                 [](u32 word) { return swap_bits(swap_bits(word, 0x0000FF00, 8), 0x00F000F0, 4); });
  } else {
    change_words(codes, [](u32 word) {
      return (word & 0x70707070) | (word & 0x07070707) << 1 | (word & 0x08080808) << 4 |
             (word & 0x80808080) >> 7;
    });
  }
}

void restore_nibbles(Element element, std::byte* codes) {
  if (element == Element::kTable) {
    change_words(codes,
                 [](u32 word) { return swap_bits(swap_bits(word, 0x00F000F0, 4), 0x0000FF00, 8); });
  } else {
    change_words(codes, [](u32 word) {
      return (word & 0x70707070) | (word >> 1 & 0x07070707) | (word >> 4 & 0x08080808) |
             (word << 7 & 0x80808080);
    });
  }
}

}  // namespace bitkiln::cuda
