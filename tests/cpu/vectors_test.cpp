#include "support/vectors.hpp"

#include "cpu/cpu_layer.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::testing {
namespace {

BITKILN_ON_EACH_ISA(Vectors);

TEST_P(Vectors, EveryLayerGivesItsProducersOutput) {
  const std::vector<std::string> names = layer_vectors();
  ASSERT_FALSE(names.empty());
  for (const std::string& name : names) {
    SCOPED_TRACE(name);
    const LayerVector vector = load_layer_vector(name);
    const CpuLayer layer = pack(vector.weight);
    for (const Tensor& x : {vector.x, vector.x.to_float()}) {
      EXPECT_LE(relative_error(layer(x), vector.expected_y), tolerance(x.dtype()));
    }
    expect_matches(vector.weight, {1, 14});
  }
}

}  // namespace
}  // namespace bitkiln::testing
