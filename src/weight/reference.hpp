#pragma once

#include <cstdint>

#include "base/threads.hpp"
#include "weight/weight.hpp"

// The plain, exact meaning of a Weight, which dequantize returns and every kernel is tested
// against.
namespace bitkiln {

// Rows [first_channel, first_channel + count) of V, as fp32 [count, columns].
void decode_channels(const Weight& weight, int64_t first_channel, int64_t count, float* out);

// The dense weight [out_features, in_features], transforms included, rounded to `dtype` (kF16,
// kBF16 or kF32) in `out`.
void dequantize(const Weight& weight, DType dtype, void* out, const Threads& threads);

// The layer's output for x [rows, in_features], as float64 [rows, out_features]: bias and QQQ's
// rounding of x included, with sums in double precision.
Tensor reference_multiply(const Weight& weight, const Tensor& x, const Threads& threads);

}  // namespace bitkiln
