#pragma once

#include "cpu/runtime/isa.hpp"
#include "cpu/simd/kernels.hpp"
#include "cpu/simd/step_kernels.hpp"

namespace bitkiln::cpu {

struct Kernels {
  Isa isa;
  const RowKernels* rows;
  const TransformKernels* transforms;
  const ElementKernels* elements;
  const ProductKernels* products;
  const Engine* fp32;    // runs every format
  const Engine* ragged;  // the same, for ragged matrices
  const Engine* int8;
  const Engine* bf16;  // or null
};

// Only those of a supported instruction set may be called.
const Kernels& kernels_of(Isa isa);

}  // namespace bitkiln::cpu
