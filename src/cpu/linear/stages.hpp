#pragma once

#include <cstdint>

#include "cpu/linear/plan.hpp"

// The steps of a call, each on a part of a batch and with one worker's scratch memory.
namespace bitkiln::cpu {

// Everything before the matrix: fills in the row's cells, terms and factor.
void prepare_row(const Batch& batch, int64_t row, float* scratch);

// A *strip* is one panel of a block.
int64_t count_strips(const Batch& batch);

// Writes the strips' part of y or, if a Hadamard transform follows, of the batch's products.
void multiply_strips(const Batch& batch, int64_t first, int64_t end, float* scratch);

// That transform, and the steps after it.
void transform_products(const Batch& batch, int64_t row, float* scratch);

}  // namespace bitkiln::cpu
