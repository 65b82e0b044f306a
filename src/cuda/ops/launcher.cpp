#include "cuda/ops/launcher.hpp"

#include "base/text.hpp"

namespace bitkiln::cuda {

SequenceArguments Launcher::sequences() const {
  const ops::Sequences& all = step.sequences;
  return {reinterpret_cast<i64*>(all.tokens), all.lengths, all.starts, static_cast<int>(all.slots),
          static_cast<int>(step.tokens)};
}

void Launcher::launch(const char* name, const std::string& constants, Launch grid,
                      const void* arguments) {
  const KernelSource source{text("bitkiln_{}", name), name,
                            text("#include \"cuda/kernels/ops/config.hpp\"\n"
                                 "namespace bitkiln::cuda {{\n"
                                 "constexpr Real kType = Real({});\n{}}}\n"
                                 "#include \"cuda/kernels/ops/{}.cuh\"\n",
                                 static_cast<int>(type()), constants, name)};
  const LaunchOrder order = next_order();
  grid.overlaps_previous = order.overlaps_previous;
  grid.stream = order.stream;
  Kernel::of(source, target.index).launch(grid, arguments);
}

NormWeights weights_of(const ops::RmsNorm& norm) {
  return {norm.weight.data, norm.epsilon, norm.offset, real_of(norm.weight.dtype)};
}

HalfColumns columns_of(const ops::Columns& columns) {
  return {static_cast<const Half*>(columns.data), columns.stride};
}

}  // namespace bitkiln::cuda
