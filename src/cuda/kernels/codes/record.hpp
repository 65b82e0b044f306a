#pragma once

#include "weight/element.hpp"

// The packed layout, shared by the packer and the kernels.
//
// A *strip* is 16 channels, a *block* is 128 slots, and a *record* holds one strip of one block.
// Records are stored block by block, so the strips of any tile are one contiguous copy, and the
// whole GPU reads memory from front to back.
//
// A record is eight A operands of a 16x16 tensor-core *step*, which mma.sync and wgmma share. Lane
// l has rows l/4 and l/4 + 8, and 32 *pairs* of neighbouring slots: pair 4·step + i is in row
// l/4 + 8·(i%2), at slot 16·step + 8·(i/2) + 2·(l%4). The low halves of the lane's words are one
// stream of fields with each pair's first code, and the high halves another with the second, so
// one mask extracts a pair (see field_of). Trellis codes cannot be split so: there the lane's words
// are one stream, with its 8·bits new bits of each step as a little-endian integer. Binary and
// ternary codes are condensed from the streams of 2 bits, as condensed.cuh describes.
//
// Scales follow the codes, then zero points or offsets, then any block factors.
// A ragged record ends with 64 *marks*: bit j is set if slots 2·j and 2·j + 1 begin a later unit.
namespace bitkiln::cuda {

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kLanes = 32;
constexpr int kStripChannels = 16;
constexpr int kBlockSlots = 128;
constexpr int kStepSlots = 16;
constexpr int kBlockSteps = kBlockSlots / kStepSlots;

constexpr int pieces(int size, int piece) { return (size + piece - 1) / piece; }
constexpr int aligned(int size, int alignment) { return pieces(size, alignment) * alignment; }
constexpr int next_power_of_two(int size) {
  return size <= 1 ? 1 : 2 * next_power_of_two(pieces(size, 2));
}

// A matrix of gates and ups may be packed with eight gates and then their eight ups in each strip,
// so that one lane has a gate and its up. This is the output that a packed channel stands for.
constexpr int output_of_paired(int channel, int channels) {
  return channel / kStripChannels * 8 + channel % 8 + channel / 8 % 2 * (channels / 2);
}

// Where a pair stands in its lane's streams, and which pair stands there. At 8 bits a word holds
// two pairs of one row, and so is an operand of the 8-bit tensor cores as it is.
constexpr int field_of(int pair, int bits) {
  return bits == 8 ? pair / 4 * 4 + pair % 2 * 2 + pair / 2 % 2 : pair;
}

// Folding leaves fp16 weights near the subnormals, where a scale this far below its channel's
// largest starts to lose bits. A matrix that has one gets negative normalizers, and is not folded.
// Folded weights that round to int8 are not clamped, so a matrix that needs the clamp refuses too.
constexpr float kFoldableScaleRatio = 32;

constexpr int kFixedNormalizerExponent = -9;

// Of ternary codes.
constexpr int kDigitsInByte = 5;
constexpr int kPairsInFractions = 30;

// The values of Element::kTable, in two *planes* of four words: the low bytes of all 16, then their
// high bytes.
struct BytePlanes {
  bool of_bytes = false;  // all values are int8, so the low plane has them, plus 128
  int exponent = 0;       // otherwise they are times 2^exponent, and so at most 1
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code has no <array>.
  u32 halves[8] = {};
  u32 bfloats[8] = {};
  // NOLINTEND(modernize-avoid-c-arrays)
};

struct RecordFormat {
  Element element = Element::kInteger;
  int bits = 4;
  int unit = kBlockSlots;
  int zero_point = 0;
  ScaleKind scales = ScaleKind::kNone;
  bool has_zero_points = false;
  bool rounds_to_int8 = false;
  int ragged_units = 0;
  bool has_offsets =
      false;  // in place of zero points: added after scaling, and stored as scales are
  // For GPTQModel's matrices: the records' *tails* are stored by themselves, in the same order.
  bool tables_apart = false;
  BytePlanes table = {};

  // Not packed at all (see dense.cuh).
  constexpr bool dense() const { return bits == 16; }
  constexpr bool ragged() const { return ragged_units > 0; }
  constexpr int units() const { return ragged() ? ragged_units : kBlockSlots / unit; }
  // In a ragged record, a lane has a copy of the unit of each of its pairs in a row.
  constexpr int lane_units() const { return ragged() ? 2 * kBlockSteps : units(); }
  constexpr int lane_table_bytes(int field_bits) const { return 2 * lane_units() * field_bits / 8; }
  constexpr int pair_bits() const { return bitkiln::pair_bits(element, bits); }
  constexpr int lane_words() const {
    return element == Element::kBinary ? 2 : element == Element::kTernary ? 3 : pair_bits();
  }
  // A lane of ternary codes has one more byte. Those of all lanes follow the words.
  constexpr bool has_last_byte() const { return element == Element::kTernary; }
  constexpr int last_byte_offset(int lane) const { return kLanes * lane_words() * 4 + lane; }

  // Lanes interleave in runs of four words, then of two and of one for those left: one load each.
  constexpr int word_offset(int lane, int word) const {
    const int run = word / 4 < lane_words() / 4 ? 4 : word / 2 < lane_words() / 2 ? 2 : 1;
    const int place = word & (run - 1);
    return 4 * ((word - place) * kLanes + lane * run + place);
  }

  // Scales and zero points follow the codes, as two tables of fields.
  constexpr int table_index(int row, int unit_index) const {
    return (row % 8 * units() + unit_index) * 2 + row / 8;
  }
  constexpr int scale_bits() const { return bits_of(scales); }
  constexpr int zero_bits() const {
    return has_offsets ? scale_bits() : !has_zero_points ? 0 : bits <= 4 ? 4 : 8;
  }
  constexpr int table_bytes(int field_bits) const {
    return kStripChannels * units() * field_bits / 8;
  }
  constexpr int code_bytes() const { return last_byte_offset(has_last_byte() ? kLanes : 0); }
  constexpr int scales_offset() const { return code_bytes(); }
  constexpr int zeros_offset() const { return scales_offset() + table_bytes(scale_bits()); }
  constexpr int factors_offset() const { return zeros_offset() + table_bytes(zero_bits()); }
  constexpr int marks_offset() const { return factors_offset() + 8 * lane_factor_bytes(); }

  // A lane's block factors are side by side: those of the scales, then those of the offsets.
  constexpr int lane_factor_bytes() const {
    return !has_block_factors(scales) ? 0 : has_offsets ? 8 : 4;
  }
  constexpr int factor_offset(int row, bool of_offsets) const {
    return factors_offset() + row % 8 * lane_factor_bytes() + (of_offsets ? 4 : 0) + row / 8 * 2;
  }

  // Those of a format that rounds to int8 are part of decoding instead.
  constexpr bool has_unit_scales() const { return scales != ScaleKind::kNone && !rounds_to_int8; }

  // Whether one FMA can subtract the zero point and scale, rounding once: zero · scale is exact.
  constexpr bool can_fold() const {
    return is_integer(element) && zero_bits() == 0 && has_unit_scales() &&
           (zero_point & (zero_point - 1)) == 0 && scales != ScaleKind::kSquared &&
           !has_block_factors(scales);
  }

  // NVFP4's scales times 2^-9 are below 1, and every product with a code is exact.
  constexpr bool has_fixed_normalizer() const {
    return element == Element::kE2M1 && scales == ScaleKind::kE4M3;
  }

  // Copies move multiples of 16 bytes.
  constexpr int bytes() const { return aligned(marks_offset() + (ragged() ? 8 : 0), 16); }
  constexpr int tail_bytes() const { return bytes() - code_bytes(); }
  // From one record's codes to the next one's.
  constexpr int pitch() const { return tables_apart ? code_bytes() : bytes(); }
};

}  // namespace bitkiln::cuda
