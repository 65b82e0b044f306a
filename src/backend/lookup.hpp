#pragma once

#include <cstddef>
#include <cstdint>

#include "weight/lowering/lowering.hpp"

// Reading single rows of a packed weight, as an embedding does.
namespace bitkiln {

// Whether every backend gives such a weight's rows with the bits of the reference.
bool can_look_up(const Blueprint& blueprint);

// Throws unless it does.
void check_can_look_up(const Blueprint& blueprint);

// y[r] = the weight's row ids[r]. All memory is the caller's, on the backend's kind of device.
struct LookupCall {
  const std::byte* packed = nullptr;
  const int64_t* ids = nullptr;  // one that is no row gives NaN on a GPU, and an error on a CPU
  int64_t rows = 0;              // at least 1
  DType dtype = DType::kF16;     // or kBF16 or kF32
  void* y = nullptr;             // [rows, in_features], aligned to 16 bytes
};

}  // namespace bitkiln
