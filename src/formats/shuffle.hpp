#pragma once

#include <cstdint>

#include "base/tensor.hpp"
#include "base/threads.hpp"

// Rearrangements of matrices that several formats share.
namespace bitkiln {

// [rows, columns, ...] to [columns, rows, ...].
Tensor transposed(const Tensor& tensor, const Threads& threads);

// The top left corner of a matrix.
Tensor cropped(const Tensor& matrix, int64_t rows, int64_t columns);

// The first `bits` bits of each row of a matrix of any type, as rows of uint32 with zeros to spare.
// Shares the elements if they have that form already.
Tensor word_rows(const Tensor& matrix, int64_t bits, const Threads& threads);

// The first `count` fields of each row of uint32, as a row of uint8.
Tensor unpacked_fields(const Tensor& words, int bits, int64_t count, const Threads& threads);

// The inverse of unpacked_fields().
Tensor packed_fields(const Tensor& fields, int bits, const Threads& threads);

// Packs `count` bytes, each below 2^bits, into the (count · bits + 7) / 8 bytes at `out`.
void pack_fields(const uint8_t* fields, int64_t count, int bits, void* out);

// Rows to a task, so that a task is worth its cost and there are many.
int64_t rows_per_task(int64_t row_bytes);

}  // namespace bitkiln
