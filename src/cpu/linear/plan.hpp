#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "backend/backend.hpp"
#include "cpu/linear/packing.hpp"
#include "cpu/runtime/dispatch.hpp"
#include "cpu/transforms/transforms.hpp"

// What is decided before any arithmetic: once for a layer, and then for each call.
namespace bitkiln::cpu {

// An engine, with its kernel for each segment of the matrix.
struct Method {
  const Engine* engine;
  std::vector<SpanKernel> kernels;
  bool has_row_kernels = true;  // every one of them

  int64_t row_cells() const { return kSpan / engine->depth; }
};

// A method, and how many rows of its cells each row of x becomes. Their products are added up.
struct Route {
  const Method* method = nullptr;
  int parts = 1;

  explicit operator bool() const { return method != nullptr; }
};

struct Layer {
  Layer(Blueprint lowered, const LayerOptions& layer_options, Isa isa);

  // The route that can take all of these rows.
  Route whole_route(int64_t rows, DType dtype) const;
  // If present, a faster one for those spans of them that limbs hold exactly.
  Route limb_route(int64_t rows, DType dtype) const;

  Blueprint blueprint;
  LayerOptions options;
  const Kernels& kernels;
  Layout layout;
  int64_t columns;
  int64_t slots;
  HadamardTransform before;
  HadamardTransform after;
  bool rounds_units;  // each unit of x is rounded to int8 with a step of its own
  bool rounds;        // that, or the format itself rounds x
  bool streams_into_l2 = cpu::streams_into_l2();
  bool keeps_bits;  // the entries of x reach the matrix as they are

  // Each is present if this CPU has the engine, and the engine a kernel for these codes.
  std::optional<Method> fp32;
  std::optional<Method> bf16;
  std::optional<Method> int8;
};

// The size of each of the fewest equal parts of `total` that are no larger than `limit`.
int64_t even_part(int64_t total, int64_t limit);

// A call goes through its rows in *batches*, which bounds the workspace. Each batch is prepared,
// then multiplied in *blocks* of rows and panels that workers claim. How the work is
// divided changes no sum.
struct Plan {
  Plan(const Layer& layer, int64_t rows, DType dtype, int threads);

  // Where the workspace holds the rows for one route.
  struct Operands : Route {
    int64_t cells = 0;  // [span][row][part][row_cells()]
    int64_t terms = 0;  // [span][row][part][kSpanUnits]
  };

  Operands whole;
  Operands limbs;       // if present, a block is one panel of all the rows
  bool x_stays_cached;  // from one block to the next
  int64_t batch_rows;
  int64_t block_rows;
  int64_t block_panels;  // at most
  int workers;

  // Offsets into the workspace.
  int64_t unsplit;      // [span][row]: whether the limbs leave this to `whole`
  int64_t fine_quads;   // for the limbs of one row: see fine_quads.hpp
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
  uint32_t* cells(const Plan::Operands& of, int64_t span, int64_t row) const {
    return at<uint32_t>(of.cells) + (span * rows + row) * of.parts * of.method->row_cells();
  }
  UnitTerms* terms(const Plan::Operands& of, int64_t span, int64_t row) const {
    return at<UnitTerms>(of.terms) + (span * rows + row) * of.parts * kSpanUnits;
  }
  bool& unsplit(int64_t span, int64_t row) const {
    return at<bool>(plan.unsplit)[span * rows + row];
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
