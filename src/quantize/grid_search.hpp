#pragma once

#include <span>

#include "base/tensor.hpp"
#include "base/threads.hpp"
#include "formats/writers/scheme.hpp"

namespace bitkiln {

// A group's *grid* is the values that its codes stand for: (code − zero point) · scale.
struct Grids {
  Tensor scales;       // [channels, groups]: float16, or float32 if the largest does not suit that
  Tensor zero_points;  // uint8 [channels, groups]
};

// Throws an Error that names the field at fault.
void check_scheme(const RoundingScheme& scheme);

// The columns in each group of a row but the last.
int64_t group_size_of(const RoundingScheme& scheme, int64_t columns);

// Searches for the grid on which each group of a finite float32, float16 or bfloat16 matrix has the
// least squared error. `importance` is empty, or a positive factor for each column's error.
// Symmetric codes reach one step further below zero than above, so a scale may be negative.
Grids choose_grids(const Tensor& dense, std::span<const float> importance,
                   const RoundingScheme& scheme, const Threads& threads);

}  // namespace bitkiln
