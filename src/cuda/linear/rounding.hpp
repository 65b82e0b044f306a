#pragma once

#include "backend/backend.hpp"
#include "cuda/linear/multiply.hpp"

// Rounding x for the 8-bit tensor cores, just before the multiplication.
namespace bitkiln::cuda {

int64_t rounding_bytes(const Problem& problem, int64_t rows);

// Rounds the x of `arguments` into `workspace`, and points them at the result.
void launch_rounding(const Kernel& kernel, const Problem& problem, MultiplyArguments& arguments,
                     std::byte* workspace, const LaunchOrder& order);

}  // namespace bitkiln::cuda
