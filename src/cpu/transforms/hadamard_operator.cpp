#include <algorithm>

#include "cpu/runtime/worker_floats.hpp"
#include "cpu/runtime/workers.hpp"
#include "cpu/transforms/operators.hpp"
#include "cpu/transforms/transforms.hpp"

namespace bitkiln::cpu {

void hadamard(const Kernels& kernels, const HadamardCall& call, const Threads& threads) {
  const HadamardTransform transform(call.shape, call.family, call.transposed);
  const int64_t block = call.shape.block;
  // Short rows that need no padding go several at a time.
  constexpr int64_t kLeastRun = 1024;
  const int64_t run_rows = call.length == block ? ceil_div(kLeastRun, block) : 1;
  const int64_t run = round_up(run_rows * block, kTile);
  const int64_t runs = ceil_div(call.rows, run_rows);
  const int64_t grain = rows_per_claim(run);
  const int workers = useful_workers(threads, runs, grain);
  const WorkerFloats scratch(workers, 2 * run);
  share_out(threads, workers, runs, grain, [&](int64_t index, int64_t worker) {
    const int64_t first = index * run_rows * call.length;
    const int64_t rows = std::min(run_rows, call.rows - index * run_rows);
    const int64_t count = rows * call.length;
    float* values = scratch.of(worker);
    float* spare = values + run;
    kernels.rows->load(call.x.dtype, call.x.at(first), count, values);
    std::fill(values + count, values + rows * block, 0.0F);
    transform.apply(kernels, values, spare, rows * block);
    kernels.rows->finish(values, count, {nullptr, call.scale, nullptr}, call.y.dtype,
                         call.y.at(first));
  });
}

}  // namespace bitkiln::cpu
