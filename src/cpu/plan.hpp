#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/backend.hpp"
#include "cpu/dispatch.hpp"
#include "cpu/layout.hpp"
#include "cpu/transforms.hpp"

// What is decided before any arithmetic: once for a layer, and then for each call.
namespace bitkiln::cpu {

// An engine, with its kernel for each segment of the matrix.
struct Method {
  const Engine* engine;
  std::vector<SpanKernel> kernels;

  int64_t row_cells() const { return kSpan / engine->depth; }
};

struct Layer {
  Layer(Blueprint lowered, const LayerOptions& layer_options, Isa isa);

  const Method& method_for(int64_t rows, DType dtype) const;

  Blueprint blueprint;
  LayerOptions options;
  const Kernels& kernels;
  Layout layout;
  int64_t columns;
  int64_t slots;
  HadamardTransform before;
  HadamardTransform after;
  bool rounds_units;  // each unit of x is rounded to int8 with a step of its own

  // Each is present if it gives this layer's result, from bf16 rows in the case of `bf16`.
  std::optional<Method> fp32;
  std::optional<Method> bf16;
  std::optional<Method> int8;
};

// A call goes through its rows in *batches*, which bounds the workspace. Each batch is prepared,
// then multiplied in *blocks* of rows and panels that workers claim one by one. How the work is
// divided changes no sum.
struct Plan {
  Plan(const Layer& layer, int64_t rows, DType dtype, int threads);

  const Method& method;
  int64_t batch_rows;
  int64_t block_rows;
  int64_t block_panels;
  int64_t claimed_blocks;  // consecutive blocks that a worker claims at once
  int workers;

  // Offsets into the workspace.
  int64_t cells;        // [span][row][row_cells()]
  int64_t terms;        // [span][row][kSpanUnits]
  int64_t row_factors;  // [row]
  int64_t products;     // [row][panels · kPanel], if a Hadamard transform follows the matrix
  int64_t scratch;      // [worker][scratch_bytes]
  int64_t scratch_bytes;
  int64_t row_floats;  // the size of each of two rows that a worker's scratch can hold
  int64_t workspace_bytes;
};

// The rows of a call that are in the workspace together.
struct Batch {
  const Layer& layer;
  const Plan& plan;
  const Call& call;
  int64_t first_row;
  int64_t rows;

  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(call.workspace + offset);
  }
  uint32_t* cells(int64_t span, int64_t row) const {
    return at<uint32_t>(plan.cells) + (span * rows + row) * plan.method.row_cells();
  }
  UnitTerms* terms(int64_t span, int64_t row) const {
    return at<UnitTerms>(plan.terms) + (span * rows + row) * kSpanUnits;
  }
  float& row_factor(int64_t row) const { return at<float>(plan.row_factors)[row]; }
  float* products(int64_t row) const {
    return at<float>(plan.products) + row * layer.layout.panels() * kPanel;
  }
  float* scratch(int64_t worker) const {
    return at<float>(plan.scratch + worker * plan.scratch_bytes);
  }
};

}  // namespace bitkiln::cpu
