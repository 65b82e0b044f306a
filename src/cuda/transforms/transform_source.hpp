#pragma once

#include "cuda/kernels/transforms/config.hpp"
#include "cuda/runtime/kernel_source.hpp"
#include "weight/hadamard_matrices.hpp"

// The lines that specialise the kernels that transform rows.
namespace bitkiln::cuda {

// Which matrix of a Hadamard transform's outer order is meant.
struct OuterMatrix {
  HadamardFamily family = HadamardFamily::kRotation;
  bool transposed = false;

  bool operator==(const OuterMatrix&) const = default;
};

KernelSource transform_source(const RowTransform& steps, const OuterMatrix& outer = {});
KernelSource rotation_source(const RowRotation& rotation);
KernelSource rotation_backward_source(const RowRotation& rotation);
KernelSource sum_source();

}  // namespace bitkiln::cuda
