#pragma once

#include <cstddef>

#include "cuda/kernels/codes/record.hpp"

// The decoders of tables and of FP4 want the bits of each word in another order than integers have.
// kernels/codes/table.cuh and minifloat.cuh say which.
namespace bitkiln::cuda {

constexpr int kNibbleCodeBytes = RecordFormat{.bits = 4}.code_bytes();

constexpr bool has_own_nibble_order(Element element) {
  return element == Element::kTable || element == Element::kE2M1;
}

// These change one record's codes, from the order of integers and back to it.
void reorder_nibbles(Element element, std::byte* codes);
void restore_nibbles(Element element, std::byte* codes);

}  // namespace bitkiln::cuda
