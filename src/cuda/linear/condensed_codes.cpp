#include "cuda/linear/condensed_codes.hpp"

#include <cstring>

namespace bitkiln::cuda {
namespace {

using LaneCodes = std::array<u32, 4>;

constexpr u32 kUpperBits = 0xAAAAAAAA;
constexpr u32 kBothCodes = 0x00030003;
constexpr u32 kBothBytes = 0x00FF00FF;
constexpr int kByteFractions = kPairsInFractions / kDigitsInByte;

LaneCodes condensed_binary(const LaneCodes& words) {
  return {words[0] | words[1] >> 1, words[2] | words[3] >> 1};
}

LaneCodes widened_binary(const LaneCodes& words) {
  return {words[0] & kUpperBits, words[0] << 1 & kUpperBits, words[1] & kUpperBits,
          words[1] << 1 & kUpperBits};
}

// Both halves of each word are converted at once.
LaneCodes condensed_ternary(const LaneCodes& words) {
  const auto codes_of = [&](int pair) { return words[pair / 8] >> pair % 8 * 2 & kBothCodes; };
  // Rounding up keeps every digit, since a byte has more values than five digits do.
  const auto fraction_of = [](u32 number) { return ((number & 0xFF) * 256 + 242) / 243; };
  LaneCodes result{};
#pragma GCC unroll 6
  for (int byte = 0; byte < kByteFractions; ++byte) {
    u32 numbers = 0;
#pragma GCC unroll 5
    for (int digit = 0; digit < kDigitsInByte; ++digit)
      numbers = 3 * numbers + codes_of(byte * kDigitsInByte + digit);
    result[byte / 2] |= (fraction_of(numbers) | fraction_of(numbers >> 16) << 16) << byte % 2 * 8;
  }
  result[3] = (words[3] >> 12 & 0x0F) | (words[3] >> 24 & 0xF0);
  return result;
}

LaneCodes widened_ternary(const LaneCodes& words) {
  LaneCodes result{0, 0, 0, (words[3] & 0x0F) << 12 | (words[3] & 0xF0) << 24};
  for (int byte = 0, pair = 0; byte < kByteFractions; ++byte) {
    u32 tripled = words[byte / 2] >> byte % 2 * 8;
    for (int digit = 0; digit < kDigitsInByte; ++digit, ++pair) {
      tripled = (tripled & kBothBytes) * 3;
      result[pair / 8] |= (tripled >> 8 & kBothCodes) << pair % 8 * 2;
    }
  }
  return result;
}

LaneCodes read_lane(const RecordFormat& format, const std::byte* record, int lane) {
  LaneCodes words{};
  for (int word = 0; word < format.lane_words(); ++word)
    std::memcpy(&words[word], record + format.word_offset(lane, word), 4);
  if (format.has_last_byte())
    words[3] = std::to_integer<u32>(record[format.last_byte_offset(lane)]);
  return words;
}

void write_lane(const RecordFormat& format, const LaneCodes& words, std::byte* record, int lane) {
  for (int word = 0; word < format.lane_words(); ++word)
    std::memcpy(record + format.word_offset(lane, word), &words[word], 4);
  if (format.has_last_byte())
    record[format.last_byte_offset(lane)] = static_cast<std::byte>(words[3]);
}

}  // namespace

void condense_codes(const RecordFormat& format, const TwoBitCodes& codes, std::byte* record) {
  const auto condensed = format.element == Element::kBinary ? condensed_binary : condensed_ternary;
  for (int lane = 0; lane < kLanes; ++lane)
    write_lane(format, condensed(read_lane(kTwoBitRecord, codes.data(), lane)), record, lane);
}

TwoBitCodes widen_codes(const RecordFormat& format, const std::byte* record) {
  const auto widened = format.element == Element::kBinary ? widened_binary : widened_ternary;
  TwoBitCodes codes;
  for (int lane = 0; lane < kLanes; ++lane)
    write_lane(kTwoBitRecord, widened(read_lane(format, record, lane)), codes.data(), lane);
  return codes;
}

}  // namespace bitkiln::cuda
