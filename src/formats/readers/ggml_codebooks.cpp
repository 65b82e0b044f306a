// ggml's codebook types, in which an index stands for four or eight weights. Each weight is one of
// at most 16 values, times its group's scale, so it is read as a code of its own.

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/readers/ggml_blocks.hpp"
#include "formats/readers/ggml_grids.hpp"

// Each type is headed by the fields of its block of 256, with their bytes. `d` is float16. A
// group's stored scale s stands for 2·s + 1.
namespace bitkiln {
namespace {

constexpr int kRunsOfEight = 32;

template <class T>
T entry_of(const uint8_t* array, size_t index) {
  T entry;
  std::memcpy(&entry, array + index * sizeof(T), sizeof(T));
  return entry;
}

template <int kBits>
int narrow_entry_of(const uint8_t* array, int index) {
  return array[index * kBits / 8] >> index * kBits % 8 & ((1 << kBits) - 1);
}

// The eighth sign is not stored: it makes the number of negative weights even.
uint32_t with_parity(uint32_t signs) { return (signs & 127) | __builtin_parity(signs & 127) << 7; }

// The level is a code's low three bits, and the sign its fourth.
template <int kCount>
void put_signed(const uint8_t* levels, uint32_t signs, uint8_t* codes) {
  for (int i = 0; i < kCount; ++i) codes[i] = levels[i] | (signs >> i & 1) << 3;
}

constexpr CodeTable with_negatives(const std::array<float, 8>& magnitudes) {
  CodeTable table{};
  for (size_t i = 0; i < magnitudes.size(); ++i) {
    table[i] = magnitudes[i];
    table[magnitudes.size() + i] = 0 - magnitudes[i];
  }
  return table;
}

// The scales are the top nibbles of every kStep-th word from byte kAt on.
template <int kAt, int kStep>
void scales_atop_words(const uint8_t* block, const BlockTables& tables) {
  std::memcpy(tables.outer_scale, block, 2);
  for (size_t i = 0; i < 8; ++i) {
    tables.scales[i] = 2 * (entry_of<uint32_t>(block + kAt, i * kStep) >> 28) + 1;
  }
}

template <int kAt, int kGroups>
void scales_as_nibbles(const uint8_t* block, const BlockTables& tables) {
  std::memcpy(tables.outer_scale, block, 2);
  for (int i = 0; i < kGroups; ++i) tables.scales[i] = 2 * narrow_entry_of<4>(block + kAt, i) + 1;
}

// IQ2_XXS: d, and for each 32 weights indices 4, and a word of four times 7 signs and the scale.
void iq2xxs_codes(const uint8_t* block, uint8_t* codes) {
  static const GgmlGrid<3, 8> grid(kIq2XxsMembers);
  for (int run = 0; run < kRunsOfEight; ++run, codes += 8) {
    const uint32_t signs = entry_of<uint32_t>(block + 2, run / 4 * 2 + 1) >> run % 4 * 7;
    put_signed<8>(grid.point(block[2 + run / 4 * 8 + run % 4]), with_parity(signs), codes);
  }
}

// IQ2_XS: d, indices of 9 bits below their 7 signs 64, scales 8.
void iq2xs_codes(const uint8_t* block, uint8_t* codes) {
  static const GgmlGrid<3, 8> grid(kIq2XsMembers);
  for (int run = 0; run < kRunsOfEight; ++run, codes += 8) {
    const auto entry = entry_of<uint16_t>(block + 2, run);
    put_signed<8>(grid.point(entry & 511), with_parity(entry >> 9), codes);
  }
}

// IQ2_S: d, the indices' low bytes 32, signs 32, the indices' top two bits 8, scales 8.
void iq2s_codes(const uint8_t* block, uint8_t* codes) {
  static const GgmlGrid<3, 8> grid(kIq2SMembers);
  for (int run = 0; run < kRunsOfEight; ++run, codes += 8) {
    const int index = block[2 + run] | narrow_entry_of<2>(block + 66, run) << 8;
    put_signed<8>(grid.point(index), block[34 + run], codes);
  }
}

// IQ3_XXS: d, indices 64, and IQ2_XXS's words of signs and scales 32.
void iq3xxs_codes(const uint8_t* block, uint8_t* codes) {
  static const GgmlGrid<8, 4> grid(kIq3XxsMembers);
  for (int half = 0; half < 2 * kRunsOfEight; ++half, codes += 4) {
    const uint32_t signs = entry_of<uint32_t>(block + 66, half / 8) >> half / 2 % 4 * 7;
    put_signed<4>(grid.point(block[2 + half]), with_parity(signs) >> half % 2 * 4, codes);
  }
}

// IQ3_S: d, the indices' low bytes 64 and top bits 8, signs 32, scales 4.
void iq3s_codes(const uint8_t* block, uint8_t* codes) {
  static const GgmlGrid<8, 4> grid(kIq3SMembers);
  for (int half = 0; half < 2 * kRunsOfEight; ++half, codes += 4) {
    const int index = block[2 + half] | narrow_entry_of<1>(block + 66, half) << 8;
    put_signed<4>(grid.point(index), narrow_entry_of<4>(block + 74, half), codes);
  }
}

// The levels of IQ1 are -1, 0 and 1. A *shift* of 1/8 is added or, if its sign is set, subtracted.
const uint8_t* iq1_point(int index) {
  static const GgmlGrid<3, 8> grid(kIq1Members);
  return grid.point(index);
}

// IQ1_S: d, the indices' low bytes 32, and for each 32 weights 16 bits: three more for each index,
// three of the scale, and the shift's sign.
//
// A group has one shift, so an offset holds it and two bits do for a code. In eighths a weight is
// 8·level - 7, or else -(8·(2 - level) - 7). Written so, every offset fits in int8.
void iq1s_codes(const uint8_t* block, uint8_t* codes) {
  for (int run = 0; run < kRunsOfEight; ++run, codes += 8) {
    const auto group = entry_of<uint16_t>(block + 34, run / 4);
    const uint8_t* levels = iq1_point(block[2 + run] | (group >> run % 4 * 3 & 7) << 8);
    for (int i = 0; i < 8; ++i) codes[i] = group >> 15 == 0 ? levels[i] : 2 - levels[i];
  }
}

void iq1s_tables(const uint8_t* block, const BlockTables& tables) {
  std::memcpy(tables.outer_scale, block, 2);
  std::memcpy(tables.outer_offset, block, 2);
  for (int i = 0; i < 8; ++i) {
    const auto group = entry_of<uint16_t>(block + 34, i);
    const int scale = (2 * (group >> 12 & 7) + 1) * (group >> 15 == 0 ? 1 : -1);
    tables.scales[i] = 8 * scale;
    tables.offsets[i] = -7 * scale;
  }
}

// IQ1_M: the indices' low bytes 32, a nibble for each with three more bits and the shift's sign 16,
// and four times 16 bits with four scales of three bits below a nibble of d.
void iq1m_codes(const uint8_t* block, uint8_t* codes) {
  for (int run = 0; run < kRunsOfEight; ++run, codes += 8) {
    const int nibble = narrow_entry_of<4>(block + 32, run);
    const uint8_t* levels = iq1_point(block[run] | (nibble & 7) << 8);
    for (int i = 0; i < 8; ++i) codes[i] = nibble < 8 ? levels[i] : 8 | (2 - levels[i]);
  }
}

void iq1m_tables(const uint8_t* block, const BlockTables& tables) {
  uint16_t outer = 0;
  for (int quarter = 0; quarter < 4; ++quarter) {
    const auto entry = entry_of<uint16_t>(block + 48, quarter);
    outer |= entry >> 12 << 4 * quarter;
    for (int i = 0; i < 4; ++i) tables.scales[4 * quarter + i] = 2 * (entry >> 3 * i & 7) + 1;
  }
  std::memcpy(tables.outer_scale, &outer, 2);
}

constexpr GgmlLayout widened(std::string_view name, int group, GgmlLayout::ReadCodes codes,
                             GgmlLayout::ReadTables tables, const std::array<float, 8>& magnitudes,
                             float factor) {
  const CodeTable values = with_negatives(magnitudes);
  return {name, 4, 0, group, codes, tables, DType::kI8, false, Element::kTable, values, factor};
}

constexpr std::array<float, 8> kIq2Magnitudes{8, 25, 43};

constexpr auto kCodebookLayouts = std::to_array<GgmlLayout>({
    {"IQ1_S", 2, 0, 32, iq1s_codes, iq1s_tables, DType::kI8, true, Element::kInteger, {}, 0.125},
    widened("IQ1_M", 16, iq1m_codes, iq1m_tables, {-7, 1, 9}, 0.125),
    widened("IQ2_XXS", 32, iq2xxs_codes, scales_atop_words<6, 2>, kIq2Magnitudes, 0.125),
    widened("IQ2_XS", 16, iq2xs_codes, scales_as_nibbles<66, 16>, kIq2Magnitudes, 0.125),
    widened("IQ2_S", 16, iq2s_codes, scales_as_nibbles<74, 16>, kIq2Magnitudes, 0.125),
    widened("IQ3_XXS", 32, iq3xxs_codes, scales_atop_words<66, 1>, {4, 12, 20, 28, 36, 44, 52, 62},
            0.25),
    widened("IQ3_S", 32, iq3s_codes, scales_as_nibbles<106, 8>, {1, 3, 5, 7, 9, 11, 13, 15}, 1),
});

}  // namespace

const GgmlLayout* find_ggml_codebook_layout(std::string_view name) {
  const auto* found = std::ranges::find(kCodebookLayouts, name, &GgmlLayout::name);
  return found == kCodebookLayouts.end() ? nullptr : found;
}

}  // namespace bitkiln
