#include "cuda/quantize/column_solver.hpp"

#include "cuda/runtime/kernel.hpp"

namespace bitkiln::cuda {

KernelSource column_solver_source() {
  return {"bitkiln_solve_columns", "GPTQ's column solver",
          specialised("", "cuda/kernels/quantize/solve_columns")};
}

void solve_columns(const ColumnBlock& block, const Context& context) {
  constexpr int kWarps = 4;
  if (block.rows == 0) return;
  const OnDevice on_device(context.device);
  Kernel::of(column_solver_source(), context.device)
      .launch({.blocks_x = pieces(block.rows, kWarps),
               .threads = kWarps * kLanes,
               .stream = context.stream},
              &block);
}

}  // namespace bitkiln::cuda
