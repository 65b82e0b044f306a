#pragma once

#include <bit>

#include "base/tensor.hpp"
#include "base/threads.hpp"

// Planar GPTQ cuts each code into planes, low bits first, whose widths are the powers of two that
// sum to the code's: 3 is (2, 1), 5 is (4, 1), 6 is (4, 2) and 7 is (4, 2, 1). A run of 32 codes
// holds its planes one after another, each as plain fields.
namespace bitkiln {

// At the other widths, the one plane is the plain layout.
constexpr bool has_several_planes(int bits) {
  return !std::has_single_bit(static_cast<unsigned>(bits));
}

// Both take rows of uint32 that hold whole runs.
Tensor fields_from_planes(const Tensor& words, int bits, const Threads& threads);
Tensor planes_from_fields(const Tensor& words, int bits, const Threads& threads);

}  // namespace bitkiln
