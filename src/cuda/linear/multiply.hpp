#pragma once

#include "cuda/linear/packing.hpp"
#include "cuda/linear/schedule/schedule.hpp"
#include "cuda/runtime/kernel.hpp"
#include "weight/lowering/lowering.hpp"

// Step 5 of a Blueprint: the multiplication by the matrix.
namespace bitkiln::cuda {

// Where a kernel goes, and whether it may overlap its neighbours there by PDL.
struct LaunchOrder {
  Stream stream;
  bool overlaps_previous = false;
  bool overlaps_next = false;
};

// What a multiplication leaves for the next one, if that has the same routes and workspace.
struct KnownRoutes {
  bool exist = false;
  TileHeights heights{};  // for which they are sorted, or zeros if they are not
};

// What a decoder adds to a multiplication.
struct Fusion {
  Epilogue epilogue{};
  EpilogueArguments arguments{};
  PickedExperts picked{};  // if it has logits, they take the place of the routing's ids
  KnownRoutes known{};
  bool keeps_unrouted = false;  // a route without an expert leaves its row of y as it is
};

Problem problem_of(const Blueprint& blueprint, const PackedMatrix& matrix, Real output,
                   const Device& device, bool portable);

// The arguments that concern the weights. The caller adds x, y, the bias and their sizes.
MultiplyArguments weight_arguments(const Blueprint& blueprint, const PackedMatrix& matrix,
                                   const std::byte* packed);

// `kernel` is that of the schedule's shape.
void launch_multiply(const Kernel& kernel, const Problem& problem, const Schedule& schedule,
                     MultiplyArguments& arguments, const LaunchOrder& order);

}  // namespace bitkiln::cuda
