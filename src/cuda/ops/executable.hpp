#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/step_ops.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/runtime/kernel_source.hpp"

namespace bitkiln::cuda {

// Compiles and loads the step's kernels, side by side. The first run launches them one by one, and
// later runs launch a graph. The Error for a step that has no kernels names the size or setting.
std::unique_ptr<ops::Executable> make_executable(const ops::Step& step, int device,
                                                 const ops::Allocate& allocate);

// What make_executable() would compile. This needs no GPU, and reads none of the steps' memory.
std::vector<KernelSource> kernels_of(std::span<const ops::Step> steps, const Target& target);

}  // namespace bitkiln::cuda
