#pragma once

#include <cstdint>

#include "cpu/plan.hpp"

// The steps of a call, each on a part of a batch and with one worker's scratch memory.
namespace bitkiln::cpu {

// Everything before the matrix: fills in the row's cells, terms and factor.
void prepare_row(const Batch& batch, int64_t row, float* scratch);

int64_t count_blocks(const Batch& batch);

// Writes the block's part of y or, if a Hadamard transform follows, of the batch's products.
void multiply_block(const Batch& batch, int64_t index, float* scratch);

// That transform, and the steps after it.
void transform_products(const Batch& batch, int64_t row, float* scratch);

}  // namespace bitkiln::cpu
