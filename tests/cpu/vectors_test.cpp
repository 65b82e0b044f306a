#include "support/vectors.hpp"

#include "cpu/cpu_layer.hpp"
#include "support/random_weight.hpp"
#include "support/thinned_weights.hpp"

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

TEST_P(Vectors, RaggedLayersMatch) {
  std::vector<Weight> weights = thinned_weights();
  for (int bits = 1; bits <= 8; ++bits) {
    weights.push_back(thinned_weight({700, 70, bits, 3 * bits, bits % 3 == 0}, 3));
  }
  weights.push_back(random_weight({200, 70, 4, 1, false}));
  weights.push_back(random_weight_of(Element::kE4M3, {300, 70, 8, 5}));
  for (const Weight& weight : weights) {
    const CpuLayer layer = pack(weight, {.batch_invariant = true});
    ASSERT_TRUE(layer.lowered().matrix.format.is_ragged());
    expect_matches(weight, {1, 2, 15});
    const Tensor x = random_normal(DType::kF32, {9, weight.in_features});
    EXPECT_TRUE(layer(rows_of(x, 4, 1)) == rows_of(layer(x), 4, 1));
  }
}

}  // namespace
}  // namespace bitkiln::testing
