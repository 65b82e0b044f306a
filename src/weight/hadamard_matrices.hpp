#pragma once

#include <cstdint>
#include <span>

#include "weight/weight.hpp"

// The ±1 matrices that extend Sylvester's to sizes other than powers of two. With such an A of
// order m, y[a·p + i] = Σ A[a,c] · H_p[i,j] · x[c·p + j]. Most are not symmetric.
namespace bitkiln {

// The two families differ even where they share an order.
enum class HadamardFamily : uint8_t {
  kFast,      // the fast_hadamard_transform operators: 1, 12, 20, 28, 40
  kRotation,  // rotated checkpoints: 1, 12, 20, 28, 36, 40, 52, 60, 108, 140, 156, 172
};

// Row-major [order, order], valid for ever. Throws an Error that lists the family's orders.
std::span<const int8_t> hadamard_matrix(HadamardFamily family, int order);

// The transform that a rotated checkpoint applies to `size` inputs. Throws if there is none.
Hadamard rotation_hadamard(int64_t size);

}  // namespace bitkiln
