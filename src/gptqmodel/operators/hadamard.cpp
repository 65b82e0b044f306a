#include "gptqmodel/operators/stand_in.hpp"
#include "torch/transforms.hpp"

namespace bitkiln::torch_ops::gptqmodel {
namespace {

template <int64_t kMultiple>
void transform(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  std::array arguments{stack[0], stack[1], from(kMultiple), /*transposed=*/from(false)};
  hadamard(arguments.data(), arguments.size(), 1);
  stack[0] = arguments[0];
}

const StandIn kHadamard("hadamard", [] {
  define("gptqmodel_hadamard",
         {{"fast_hadamard_transform(Tensor x, float scale) -> Tensor", transform<1>},
          {"fast_hadamard_transform_12N(Tensor x, float scale) -> Tensor", transform<12>},
          {"fast_hadamard_transform_20N(Tensor x, float scale) -> Tensor", transform<20>},
          {"fast_hadamard_transform_28N(Tensor x, float scale) -> Tensor", transform<28>},
          {"fast_hadamard_transform_40N(Tensor x, float scale) -> Tensor", transform<40>}});
});

}  // namespace
}  // namespace bitkiln::torch_ops::gptqmodel
