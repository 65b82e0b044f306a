#pragma once

#include "cpu/simd/codes/integer.hpp"
#include "cpu/simd/codes/minifloat.hpp"

// Chooses the decoder for a kind of code. Each family of codes has a file in codes/.
namespace bitkiln::cpu::BITKILN_ISA {

// Make::of<Codes>() for the decoder of integers of this width.
template <class Make, template <int> class Codes = IntegerCodes, int kBits = 8>
SpanKernel integer_kernel(int bits) {
  if constexpr (kBits > 1) {
    if (bits < kBits) return integer_kernel<Make, Codes, kBits - 1>(bits);
  }
  return Make::template of<Codes<kBits>>();
}

// The same for any element whose codes alone tell their values.
template <class Make>
SpanKernel scalar_kernel(Element element, int bits) {
  switch (element) {
    case Element::kInteger:
    case Element::kBinary:
    case Element::kTernary:
      return integer_kernel<Make>(bits);
    case Element::kE2M1:
      return Make::template of<E2M1Codes>();
    case Element::kE4M3:
      return Make::template of<ByteFloatCodes<Element::kE4M3>>();
    case Element::kE5M2:
      return Make::template of<ByteFloatCodes<Element::kE5M2>>();
    case Element::kE4M3Fnuz:
      return Make::template of<ByteFloatCodes<Element::kE4M3Fnuz>>();
    case Element::kE5M2Fnuz:
      return Make::template of<ByteFloatCodes<Element::kE5M2Fnuz>>();
    case Element::kTrellis3Inst:
    case Element::kTrellisMcg:
    case Element::kTrellisMul1:
    case Element::kTrellisMul1Half:
    case Element::kTable:
      break;
  }
  return {};
}

// The same for an engine whose sums are floats, from which no offset can be subtracted exactly.
template <class Make>
SpanKernel kernel_without_offsets(const CodeKind& kind) {
  if (!kind.off_centre) return scalar_kernel<Make>(kind.element, kind.bits);
  SpanKernel kernel = integer_kernel<Make, OffCentreCodes>(kind.bits);
  kernel.subtracts_zero_points = true;
  kernel.repeats_zero_points = kind.bits < 8;
  return kernel;
}

}  // namespace bitkiln::cpu::BITKILN_ISA
