#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/tensor.hpp"
#include "weight/element.hpp"

// A quantized linear layer, whatever its checkpoint format:
//
//   y = after(before(x) · Vᵀ) + bias
//   V[n,c] = round((decode(code[n,c]) − zero[n,g]) · (scale[n,g] · outer_scale[n,g])
//                  + offset[n,g] · outer_offset[n,g]) · final_scale[n],   where g = group_of[c]
//
// Each product is taken in fp32, and is a division where the table says so. V has `channels` rows
// and `columns` columns: out_features and in_features, or more if the format pads them.
namespace bitkiln {

constexpr int64_t kMaxFeatures = int64_t{1} << 24;

std::string_view name_of(Element element);

// The type whose minifloat_to_float() decodes a minifloat element.
DType minifloat_type(Element element);

// Consecutive columns whose codes have one width. Only EXL2 has more than one run.
struct CodeRun {
  int64_t columns = 0;
  int bits = 0;
  int zero_point = 0;  // for integer codes, when the weight has no table of zero points

  int64_t words() const { return (columns * bits + 31) / 32; }
  bool operator==(const CodeRun&) const = default;
};

using CodeTable = std::array<float, kTableEntries>;

struct Codes {
  Element element = Element::kInteger;
  int64_t channels = 0;
  std::vector<CodeRun> runs;

  // uint32 [channels, row_words()]. A row holds each run as a stream of fields (see get_field) that
  // starts on a word; spare bits are zero. Trellis codes come in indivisible 16x16 tiles instead,
  // which fill the same bytes as [channels / 16][columns / 16][8 · bits] words, each as EXL3 has
  // it.
  Tensor words;

  CodeTable table{};  // the value of each code of Element::kTable; otherwise zeros

  int64_t columns() const;
  int64_t row_words() const;
  bool operator==(const Codes&) const = default;
};

// What an entry v of a ScaleTable stands for.
enum class ScaleEncoding : uint8_t {
  kNumber,   // itself: a float16, bfloat16, float32, e4m3, e8m0 or int8
  kSquared,  // (v + 1)², for a uint8 below 16, as in EXL2
  kUint4,    // itself, for a uint8 below 16
};

// One factor of the scale or of the offset, at the checkpoint's precision. An absent table is 1
// everywhere.
struct ScaleTable {
  Tensor values;  // [ceil(channels / channel_block), ceil(groups / group_block) or 1]
  int64_t channel_block = 1;
  bool divides = false;
  int64_t group_block = 1;
  ScaleEncoding encoding = ScaleEncoding::kNumber;

  explicit operator bool() const { return static_cast<bool>(values); }
  bool varies_by_group() const { return values && values.dim(1) > 1; }
  int64_t column_of(int64_t group) const { return values.dim(1) > 1 ? group / group_block : 0; }
  float at(int64_t channel, int64_t group) const;
  float apply(float value, int64_t channel, int64_t group) const;
  bool operator==(const ScaleTable&) const = default;
};

enum class Rounding : uint8_t {
  kNone,
  kHalf,  // EXL2: to fp16, both the product of the scales and the weight
  kInt8,  // QQQ: to the nearest integer in -128..127
};

// An orthonormal transform of each `block` consecutive entries: the Kronecker product of the ±1
// "rotation" matrix of order `outer` with a Sylvester matrix, over √block. Absent if block is 0.
struct Hadamard {
  int64_t block = 0;
  int outer = 1;

  explicit operator bool() const { return block != 0; }
  bool operator==(const Hadamard&) const = default;
};

// ParoQuant's rounds of plane rotations, each within `group` consecutive entries. Absent if 0.
struct PairRotations {
  int64_t group = 0;
  Tensor pairs;   // int16 [rounds, columns]: each group of a round is a permutation of 0..group-1
  Tensor angles;  // float16, bfloat16 or float32 [rounds, columns / 2]

  explicit operator bool() const { return group != 0; }
  bool operator==(const PairRotations&) const = default;
};

// What happens to a row of x, after zeros pad it to `columns`, in the order of the fields.
struct InputTransform {
  Tensor scales;  // float16, bfloat16 or float32 [columns]
  Hadamard hadamard;
  PairRotations rotations;
  Tensor permutation;  // int32 [columns]: column c meets entry permutation[c]
  // QQQ: the row is rounded to fp16, then to multiples (-128..127) of f16(max|x| / 127).
  bool rounds_to_int8 = false;

  bool operator==(const InputTransform&) const = default;
};

// What happens to a row of the product, before it is cut to out_features.
struct OutputTransform {
  Hadamard hadamard;
  Tensor scales;  // float16, bfloat16 or float32 [channels]

  bool operator==(const OutputTransform&) const = default;
};

// fields.hpp lists every field of a Weight, and so must list a new one.
struct Weight {
  int64_t in_features = 0;
  int64_t out_features = 0;
  Codes codes;

  int64_t groups = 1;
  Tensor group_of;     // int32 [columns], in any order; groups may differ in size
  Tensor zero_points;  // uint8 [channels, groups], or absent: then each run has its own
  // Sharded along K with act-order, so the groups differ in size.
  bool thinned = false;

  ScaleTable scale;
  ScaleTable outer_scale;  // NVFP4's global scale, EXL2's group maximum, a K-quant's block scale
  ScaleTable offset;  // if absent, nothing is added. Only integer codes without zero points have it
  ScaleTable outer_offset;
  Rounding rounding = Rounding::kNone;
  ScaleTable final_scale;  // one column: QQQ's channel scale

  InputTransform before;
  OutputTransform after;
  Tensor bias;  // float16, bfloat16 or float32 [out_features], or absent

  // scale · outer_scale, with its rounding. It divides the code if scale.divides.
  float group_scale(int64_t channel, int64_t group) const;
  float group_offset(int64_t channel, int64_t group) const;

  bool operator==(const Weight&) const = default;
};

inline constexpr std::array kScaleTables{&Weight::scale, &Weight::outer_scale, &Weight::final_scale,
                                         &Weight::offset, &Weight::outer_offset};

// Throws a FormatError unless every shape, type and index is as described above. Everything
// downstream of a reader relies on it.
void validate(const Weight& weight);

// A group_of for consecutive groups of `group_size` columns, the last perhaps shorter.
Tensor consecutive_groups(int64_t columns, int64_t group_size);

// Moves a table of zero points that are all equal into the runs, which saves kernels a load.
void collapse_uniform_zero_points(Weight& weight);

}  // namespace bitkiln
