#pragma once

// GPU kernels include this file too, so it includes nothing.
namespace bitkiln {

// What a code means.
enum class Element : unsigned char {
  kInteger,  // unsigned, 1 to 8 bits
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE2M1,
  kTrellis3Inst,  // EXL3's three codebooks, 1 to 8 bits
  kTrellisMcg,
  kTrellisMul1,
};

constexpr bool is_trellis(Element element) { return element >= Element::kTrellis3Inst; }

// How a Matrix stores the scale of a unit.
enum class ScaleKind : unsigned char {
  kNone,
  kF16,
  kBF16,
  kF32,
  kE4M3,
  kE8M0,
  kSquared,  // a byte v below 16: the scale is f16((v + 1)² · unit_factors[u])
};

}  // namespace bitkiln
