#pragma once

#include <cstdint>

#include "backend/activation.hpp"
#include "base/dtype.hpp"

// What simd/ offers to the decoder's operations in ops/. As in kernels.hpp, nothing has a body.
// Strides count elements, and an untyped array holds kF16, kBF16 or kF32.
namespace bitkiln::cpu {

// y[r][c] = Σ_i x[r][i] · matrix[c][i]
struct DotProducts {
  DType dtype;
  const void* matrix;  // [columns][depth]
  const float* x;      // [rows][depth]
  float* y;
  int64_t y_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// y[r][c] = Σ_i x[r · x_row_stride + i · x_depth_stride] · matrix[i][c], plus y[r][c] if `adds`.
struct WeightedSums {
  DType dtype;
  const void* matrix;  // [depth][columns]
  const float* x;
  int64_t x_row_stride;
  int64_t x_depth_stride;
  float* y;  // [rows][columns]
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool adds;
};

// A block of keys in the online softmax of a tile of queries. Each array ends in a dimension of
// ProductKernels::tile_queries.
struct SoftmaxTile {
  float* scores;  // [keys]; replaced by their weights
  int64_t keys;
  const int32_t* first_keys;  // a query sees the keys from its first to its last
  const int32_t* last_keys;
  float* peaks;    // the largest score so far, which is finite from the start
  float* totals;   // of the weights so far, which are exp(score - peak)
  float* outputs;  // [head_dim]; rescaled to the new peaks
  int64_t head_dim;
};

struct ProductKernels {
  void (*dot_products)(const DotProducts& products);
  void (*weighted_sums)(const WeightedSums& sums);
  // matrix[r][c] = decay · matrix[r][c] + left[r] · right[c]
  void (*add_outer_product)(float* matrix, int64_t rows, int64_t columns, float decay,
                            const float* left, const float* right);
  int tile_queries;
  void (*fold_softmax)(const SoftmaxTile& tile);
};

// Each works in place on `count` values.
struct ElementKernels {
  float (*sum_of_squares)(const float* values, int64_t count);
  // values · factor · (offset + weights)
  void (*weigh)(float* values, int64_t count, float factor, float offset, const float* weights);
  // values + factor · addends
  void (*add_scaled)(float* values, int64_t count, float factor, const float* addends);
  // values + left · right
  void (*add_products)(float* values, int64_t count, const float* left, const float* right);
  // Rotates entries i and count / 2 + i, by a row of a RotaryTable.
  void (*rotate_halves)(float* values, int64_t count, const float* table);

  // The values are gates. Null stands for ups that are all 1.
  void (*activate)(float* values, int64_t count, const float* ups, Activation kind, float alpha,
                   float limit);
  // values · sigmoid(gates)
  void (*gate)(float* values, int64_t count, const float* gates);
  // cap · tanh(values / cap)
  void (*soft_cap)(float* values, int64_t count, float cap);

  // The largest value, or NaN if there is one.
  float (*largest)(const float* values, int64_t count);
  // The first index of this value, which must be there. Any NaN matches any other.
  int64_t (*find)(const float* values, int64_t count, float value);
  // exp(values - peak). Returns their sum.
  float (*exponentiate)(float* values, int64_t count, float peak);
};

}  // namespace bitkiln::cpu
