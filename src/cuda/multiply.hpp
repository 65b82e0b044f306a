#pragma once

#include "core/lowering.hpp"
#include "cuda/kernel.hpp"
#include "cuda/packing.hpp"
#include "cuda/plan.hpp"

// Step 5 of a Blueprint: the multiplication by the matrix.
namespace bitkiln::cuda {

// Where a kernel goes in its stream.
struct Turn {
  Stream stream;
  bool overlaps_previous = false;
  bool overlaps_next = false;
};

// What a decoder adds to a multiplication.
struct Fusion {
  Epilogue epilogue;
  EpilogueArguments arguments{};
  PickedExperts picked{};  // if it has logits, they take the place of the routing's ids
  Prefetch prefetch{};
};

Problem problem_of(const Blueprint& blueprint, const PackedMatrix& matrix, Real output,
                   const Device& device, bool portable);

// The arguments that concern the weights. The caller adds x, y, the bias and their sizes.
MultiplyArguments weight_arguments(const Blueprint& blueprint, const PackedMatrix& matrix,
                                   const std::byte* packed);

// `kernel` is that of the plan's shape.
void launch_multiply(const Kernel& kernel, const Problem& problem, const Plan& plan,
                     MultiplyArguments& arguments, const Turn& turn);

}  // namespace bitkiln::cuda
