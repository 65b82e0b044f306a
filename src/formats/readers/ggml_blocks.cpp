#include "formats/readers/ggml_blocks.hpp"

#include <algorithm>
#include <array>
#include <cstring>

// Each type is headed by the fields of its block, with their bytes. `d` and `m` are float16.
namespace bitkiln {
namespace {

// ggml spreads narrow fields so that a vector of bytes yields consecutive ones: within each *run*
// of kRun bytes, the lowest field of every byte comes first, then the next field of each, and so
// on. This puts kCount of them at bit kShift of the codes. Bit 0 must be filled first.
template <int kBits, int kRun, int kCount, int kShift = 0>
void spread(const uint8_t* __restrict bytes, uint8_t* __restrict codes) {
  for (int first = 0; first < kCount; bytes += kRun) {
#pragma GCC unroll 8
    for (int shift = 0; shift < 8; shift += kBits, first += kRun) {
      for (int i = 0; i < kRun; ++i) {
        const int field = bytes[i] >> shift & ((1 << kBits) - 1);
        codes[first + i] = kShift == 0 ? field : codes[first + i] | field << kShift;
      }
    }
  }
}

void copy_half(const uint8_t* half, uint8_t* out) { std::memcpy(out, half, 2); }

// K-quants subtract their offsets, and a Weight adds them.
void copy_negated_half(const uint8_t* half, uint8_t* out) {
  out[0] = half[0];
  out[1] = half[1] ^ 0x80;
}

template <int kAt>
void one_scale(const uint8_t* block, const BlockTables& tables) {
  copy_half(block + kAt, tables.scales);
}

void scale_and_offset(const uint8_t* block, const BlockTables& tables) {
  copy_half(block, tables.scales);
  copy_half(block + 2, tables.offsets);
}

// Q4_0 and IQ4_NL: d, codes 16.   Q4_1: d, m, codes 16.   MXFP4: e8m0 1, codes 16.
template <int kAt>
void nibbles(const uint8_t* block, uint8_t* codes) {
  spread<4, 16, 32>(block + kAt, codes);
}

void mxfp4_tables(const uint8_t* block, const BlockTables& tables) { tables.scales[0] = block[0]; }

// Q5_0: d, fifth bits 4, nibbles 16.   Q5_1 has m after d.
template <int kAt>
void five_bits(const uint8_t* block, uint8_t* codes) {
  spread<4, 16, 32>(block + kAt + 4, codes);
  spread<1, 1, 32, 4>(block + kAt, codes);
}

// Q8_0: d, signed codes 32.
void q8_codes(const uint8_t* __restrict block, uint8_t* __restrict codes) {
  for (int i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 0x80;
}

// NVFP4: e4m3 scales 4, codes 32. A scale has no sign, and ggml reads its NaN as zero.
void nvfp4_codes(const uint8_t* block, uint8_t* codes) { spread<4, 8, 64>(block + 4, codes); }

void nvfp4_tables(const uint8_t* block, const BlockTables& tables) {
  for (int i = 0; i < 4; ++i) tables.scales[i] = (block[i] & 0x7F) == 0x7F ? 0 : block[i] & 0x7F;
}

// Q2_K: scales and offsets as nibbles 16, codes 64, d, m.
void q2k_codes(const uint8_t* block, uint8_t* codes) { spread<2, 32, 256>(block + 16, codes); }

void q2k_tables(const uint8_t* block, const BlockTables& tables) {
  for (int i = 0; i < 16; ++i) {
    tables.scales[i] = block[i] & 15;
    tables.offsets[i] = block[i] >> 4;
  }
  copy_half(block + 80, tables.outer_scale);
  copy_negated_half(block + 82, tables.outer_offset);
}

// Q3_K: third bits 32, low bits 64, the scales' nibbles 8 and top bits 4, d.
void q3k_codes(const uint8_t* block, uint8_t* codes) {
  spread<2, 32, 256>(block + 32, codes);
  spread<1, 32, 256, 2>(block, codes);
}

void q3k_tables(const uint8_t* block, const BlockTables& tables) {
  spread<4, 8, 16>(block + 96, tables.scales);
  spread<2, 4, 16, 4>(block + 104, tables.scales);
  for (int i = 0; i < 16; ++i) tables.scales[i] -= 32;
  copy_half(block + 108, tables.outer_scale);
}

// Q4_K: d, m, scales and offsets of 6 bits 12, codes 128.   Q5_K has fifth bits 32 before them.
void q4k_codes(const uint8_t* block, uint8_t* codes) { spread<4, 32, 256>(block + 16, codes); }

void q5k_codes(const uint8_t* block, uint8_t* codes) {
  spread<4, 32, 256>(block + 48, codes);
  spread<1, 32, 256, 4>(block + 16, codes);
}

// The first four scales and offsets have a byte each, whose top bits complete the other four.
void q4k_tables(const uint8_t* block, const BlockTables& tables) {
  copy_half(block, tables.outer_scale);
  copy_negated_half(block + 2, tables.outer_offset);
  for (int i = 0; i < 4; ++i) {
    const uint8_t scale = block[4 + i];
    const uint8_t offset = block[8 + i];
    const uint8_t later = block[12 + i];
    tables.scales[i] = scale & 63;
    tables.offsets[i] = offset & 63;
    tables.scales[4 + i] = (later & 15) | scale >> 6 << 4;
    tables.offsets[4 + i] = later >> 4 | offset >> 6 << 4;
  }
}

// Q6_K: nibbles 128, top bits 64, signed scales 16, d.
void q6k_codes(const uint8_t* block, uint8_t* codes) {
  spread<4, 64, 256>(block, codes);
  spread<2, 32, 256, 4>(block + 128, codes);
}

void q6k_tables(const uint8_t* block, const BlockTables& tables) {
  std::memcpy(tables.scales, block + 192, 16);
  copy_half(block + 208, tables.outer_scale);
}

// IQ4_XS: d, the scales' top bits 2 and nibbles 4, codes 128.
void iq4xs_codes(const uint8_t* block, uint8_t* codes) { spread<4, 16, 256>(block + 8, codes); }

void iq4xs_tables(const uint8_t* block, const BlockTables& tables) {
  copy_half(block, tables.outer_scale);
  spread<4, 1, 8>(block + 4, tables.scales);
  spread<2, 1, 8, 4>(block + 2, tables.scales);
  for (int i = 0; i < 8; ++i) tables.scales[i] -= 32;
}

// TQ1_0: runs of 32 and 16 bytes with five digits each, a run of 4 with four, d. A byte is a binary
// fraction, whose ternary digits are the codes.
void tq1_codes(const uint8_t* block, uint8_t* codes) {
  for (const auto& [run, digits] : {std::pair{32, 5}, {16, 5}, {4, 4}}) {
    for (int digit = 0, power = 1; digit < digits; ++digit, power *= 3) {
      for (int i = 0; i < run; ++i) *codes++ = (block[i] * power & 0xFF) * 3 >> 8;
    }
    block += run;
  }
}

// TQ2_0: codes 64, d.
void tq2_codes(const uint8_t* block, uint8_t* codes) { spread<2, 32, 256>(block, codes); }

// Q1_0: d, bits 16. A weight is d or -d.
void q1_codes(const uint8_t* block, uint8_t* codes) {
  std::fill_n(codes, 128, 0);
  spread<1, 1, 128, 1>(block + 2, codes);
}

// The values of IQ4_NL's and IQ4_XS's codes.
constexpr CodeTable kIq4Values{-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};

constexpr auto kLayouts = std::to_array<GgmlLayout>({
    {"Q1_0", 1, 1, 128, q1_codes, one_scale<0>, DType::kF16, false, Element::kBinary},
    {"Q4_0", 4, 8, 32, nibbles<2>, one_scale<0>},
    {"Q4_1", 4, 0, 32, nibbles<4>, scale_and_offset, DType::kF16, true},
    {"Q5_0", 5, 16, 32, five_bits<2>, one_scale<0>},
    {"Q5_1", 5, 0, 32, five_bits<4>, scale_and_offset, DType::kF16, true},
    {"Q8_0", 8, 128, 32, q8_codes, one_scale<0>},
    {"Q2_K", 2, 0, 16, q2k_codes, q2k_tables, DType::kU8, true},
    {"Q3_K", 3, 4, 16, q3k_codes, q3k_tables, DType::kI8},
    {"Q4_K", 4, 0, 32, q4k_codes, q4k_tables, DType::kI8, true},
    {"Q5_K", 5, 0, 32, q5k_codes, q4k_tables, DType::kI8, true},
    {"Q6_K", 6, 32, 16, q6k_codes, q6k_tables, DType::kI8},
    {"IQ4_NL", 4, 0, 32, nibbles<2>, one_scale<0>, DType::kF16, false, Element::kTable, kIq4Values},
    {"IQ4_XS", 4, 0, 32, iq4xs_codes, iq4xs_tables, DType::kI8, false, Element::kTable, kIq4Values},
    {"MXFP4", 4, 0, 32, nibbles<1>, mxfp4_tables, DType::kE8M0, false, Element::kE2M1},
    {"NVFP4", 4, 0, 16, nvfp4_codes, nvfp4_tables, DType::kE4M3, false, Element::kE2M1},
    {"TQ1_0", 1.6, 1, 256, tq1_codes, one_scale<52>, DType::kF16, false, Element::kTernary},
    {"TQ2_0", 2, 1, 256, tq2_codes, one_scale<64>},
});

}  // namespace

const GgmlLayout* find_ggml_layout(std::string_view name) {
  const auto* found = std::ranges::find(kLayouts, name, &GgmlLayout::name);
  return found == kLayouts.end() ? find_ggml_codebook_layout(name) : found;
}

}  // namespace bitkiln
