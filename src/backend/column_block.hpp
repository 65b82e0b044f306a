#pragma once

#ifndef __CUDACC__
#include <cmath>
#endif

// The inner step of GPTQ, as the CPU and the GPU share it. The columns of a block are rounded in
// turn, and each one's error is spread over the later ones, by a row of `factor`. That is the upper
// Cholesky factor of the inverse Hessian. Rows are independent.
namespace bitkiln {

constexpr int kMostBlockColumns = 128;

// A matrix of floats in the caller's memory.
struct FloatMatrix {
  float* data = nullptr;
  long long row_stride = 0;
  long long column_stride = 0;

  float& at(long long row, long long column) const {
    return data[row * row_stride + column * column_stride];
  }
};

struct ColumnBlock {
  FloatMatrix work;               // [rows, columns]: the weights, which the errors change
  FloatMatrix factor;             // [columns, columns]
  FloatMatrix scales;             // [groups, rows]
  FloatMatrix zeros;              // [groups, rows]
  const int* group_of = nullptr;  // [columns]
  // The results are [rows, columns].
  FloatMatrix rounded;
  FloatMatrix errors;  // over the factor's diagonal
  FloatMatrix losses;  // their squares; may have no data
  int rows = 0;
  int columns = 0;
  int groups = 0;
  float top_code = 0;
};

// A compiler may not fuse this with a sum, so that every device gives the same bits.
inline float unfused_product(float left, float right) {
#ifdef __CUDACC__
  return __fmul_rn(left, right);
#else
  return left * right;
#endif
}

// One entry of a block, and what it takes to round it.
struct BlockEntry {
  float scale = 1;
  float zero = 0;
  float diagonal = 1;
  float top_code = 0;

  BlockEntry() = default;

  // A GPU cannot report a group that does not exist, so its scale is 0 and its results are NaN.
  BlockEntry(const ColumnBlock& block, int row, int column)
      : diagonal(block.factor.at(column, column)), top_code(block.top_code) {
    const int group = block.group_of[column];
    const bool exists = group >= 0 && group < block.groups;
    scale = exists ? block.scales.at(group, row) : 0;
    zero = exists ? block.zeros.at(group, row) : scale / scale;
  }

  // Ties go to even, and NaN stays NaN.
  float rounded(float value) const {
    float code = rintf(value / scale) + zero;
    code = code < 0 ? 0 : code;
    code = code > top_code ? top_code : code;
    return unfused_product(scale, code - zero);
  }

  float error(float value) const { return (value - rounded(value)) / diagonal; }

  // `value` has taken the errors of all earlier columns.
  void finish(const ColumnBlock& block, int row, int column, float value) const {
    const float miss = value - rounded(value);
    block.rounded.at(row, column) = rounded(value);
    block.errors.at(row, column) = error(value);
    block.work.at(row, column) = value - unfused_product(error(value), diagonal);
    if (block.losses.data != nullptr) {
      block.losses.at(row, column) = miss * miss / (diagonal * diagonal);
    }
  }
};

}  // namespace bitkiln
