#pragma once

#include <cstddef>
#include <span>

#include "weight/weight.hpp"

// A Weight as one self-contained, versioned string of bytes, which state_dict and pickles hold.
// Users store these, so every later release must read every earlier version.
namespace bitkiln {

// uint8 [size]. Equal weights give equal bytes.
Tensor archive(const Weight& weight);

// The result is valid and does not refer to `bytes`. Throws a FormatError otherwise.
Weight unarchive(std::span<const std::byte> bytes);

}  // namespace bitkiln
