#include "support/thinned_weights.hpp"

#include "support/vectors.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln::testing {
namespace {

Weight last_part(const Weight& weight, int parts) {
  const int64_t size = weight.in_features;
  return shard(weight, 1, size - size / parts, size, own_threads());
}

}  // namespace

Weight thinned_weight(IntegerWeightSpec whole, int parts, uint64_t seed) {
  whole.act_order = true;
  return last_part(random_weight(whole, seed), parts);
}

std::vector<Weight> thinned_weights() {
  Weight fp4 = random_weight_of(Element::kE2M1, {1024, 40, 4, 16, true, true});
  fp4.scale.values = random_bytes(DType::kE4M3, {40, fp4.groups}, 0x20, 0x38);
  return {thinned_weight({8192, 600, 4, 128}, 8),
          thinned_weight({4096, 70, 3, 32, false, true, DType::kBF16}, 8),
          thinned_weight({3000, 130, 8, 128, false, true, DType::kF32}, 2), last_part(fp4, 4),
          last_part(load_layer_vector("exl2/b3_2_mixed_groups").weight, 2)};
}

}  // namespace bitkiln::testing
