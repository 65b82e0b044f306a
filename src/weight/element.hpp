#pragma once

// The kinds of codes and of scales. GPU kernels include this file too, so it includes nothing.
//
// No switch on these enums has a default, so the compiler lists what a new enumerator needs.
namespace bitkiln {

// What a code means.
enum class Element : unsigned char {
  kInteger,  // unsigned
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE2M1,
  kTrellis3Inst,  // EXL3's three codebooks
  kTrellisMcg,
  kTrellisMul1,
  kTrellisMul1Half,  // every second code is a bit wider than the stated width
  kTable,            // an index into Codes::table
  // Integers of 2 bits with the zero point 1, which leave codes unused and so pack *condensed*.
  kBinary,   // 0 or 2
  kTernary,  // 0, 1 or 2
};

// The elements of a family share a decoder in each backend.
enum class CodeFamily : unsigned char { kInteger, kMinifloat, kTrellis, kTable };

// Which codes of a minifloat are NaN.
enum class NanCodes : unsigned char {
  kNone,
  kTopExponent,  // as in IEEE 754, beside the infinities
  kAllOnes,      // with either sign
  kNegativeZero,
};

struct CodeTraits {
  const char* name = nullptr;
  CodeFamily family = CodeFamily::kInteger;
  int bits = 0;  // 0 for any width from 1 to 8

  // Of a minifloat.
  int exponent_bits = 0;
  int bias = 0;
  NanCodes nans = NanCodes::kNone;
};

constexpr CodeTraits traits_of(Element element) {
  switch (element) {
    case Element::kInteger:
      return {"integer", CodeFamily::kInteger};
    case Element::kE4M3:
      return {"e4m3", CodeFamily::kMinifloat, 8, 4, 7, NanCodes::kAllOnes};
    case Element::kE5M2:
      return {"e5m2", CodeFamily::kMinifloat, 8, 5, 15, NanCodes::kTopExponent};
    case Element::kE4M3Fnuz:
      return {"e4m3fnuz", CodeFamily::kMinifloat, 8, 4, 8, NanCodes::kNegativeZero};
    case Element::kE5M2Fnuz:
      return {"e5m2fnuz", CodeFamily::kMinifloat, 8, 5, 16, NanCodes::kNegativeZero};
    case Element::kE2M1:
      return {"e2m1", CodeFamily::kMinifloat, 4, 2, 1};
    case Element::kTrellis3Inst:
      return {"trellis-3inst", CodeFamily::kTrellis};
    case Element::kTrellisMcg:
      return {"trellis-mcg", CodeFamily::kTrellis};
    case Element::kTrellisMul1:
    case Element::kTrellisMul1Half:
      return {"trellis-mul1", CodeFamily::kTrellis};
    case Element::kTable:
      return {"table", CodeFamily::kTable, 4};
    case Element::kBinary:
      return {"binary", CodeFamily::kInteger, 2};
    case Element::kTernary:
      return {"ternary", CodeFamily::kInteger, 2};
  }
  return {};
}

constexpr CodeFamily family_of(Element element) { return traits_of(element).family; }
constexpr bool is_integer(Element element) { return family_of(element) == CodeFamily::kInteger; }
constexpr bool is_condensed(Element element) {
  return element == Element::kBinary || element == Element::kTernary;
}
constexpr bool is_trellis(Element element) { return family_of(element) == CodeFamily::kTrellis; }
constexpr bool has_half_bit(Element element) { return element == Element::kTrellisMul1Half; }
constexpr Element codebook_of(Element trellis) {
  return has_half_bit(trellis) ? Element::kTrellisMul1 : trellis;
}

// The bits that two consecutive codes of a stated width take.
constexpr int pair_bits(Element element, int bits) {
  return 2 * bits + (has_half_bit(element) ? 1 : 0);
}

constexpr int kTableEntries = 16;

// How a Matrix stores the scale of a unit, and its offset if it has one.
enum class ScaleKind : unsigned char {
  kNone,
  kF16,
  kBF16,
  kF32,
  kE4M3,
  kE8M0,
  kSquared,  // a byte v below 16: the scale is f16((v + 1)² · unit_factors[u])
  // A small integer, times an fp16 factor that each channel has for each block of slots.
  kBlockInt8,
  kBlockUint4,
};

constexpr bool has_block_factors(ScaleKind kind) {
  return kind == ScaleKind::kBlockInt8 || kind == ScaleKind::kBlockUint4;
}

// Of one entry, once it is packed.
constexpr int bits_of(ScaleKind kind) {
  switch (kind) {
    case ScaleKind::kNone:
      return 0;
    case ScaleKind::kSquared:
    case ScaleKind::kBlockUint4:
      return 4;
    case ScaleKind::kE4M3:
    case ScaleKind::kE8M0:
    case ScaleKind::kBlockInt8:
      return 8;
    case ScaleKind::kF16:
    case ScaleKind::kBF16:
      return 16;
    case ScaleKind::kF32:
      return 32;
  }
  return 0;
}

}  // namespace bitkiln
