#pragma once

#include "backend/column_block.hpp"
#include "base/context.hpp"
#include "cuda/runtime/kernel_source.hpp"

namespace bitkiln::cuda {

KernelSource column_solver_source();

// For a block in a GPU's memory.
void solve_columns(const ColumnBlock& block, const Context& context);

}  // namespace bitkiln::cuda
