#include "formats/writers/module_writer.hpp"

#include <array>
#include <set>

#include "formats/writers/fingerprint.hpp"
#include "support/assertions.hpp"
#include "weight/fields.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln::testing {
namespace {

TEST(Fingerprint, TellsTheGoldenWeightsApart) {
  std::set<uint64_t> seen;
  for (const std::string& name : layer_vectors()) {
    EXPECT_TRUE(seen.insert(fingerprint(load_layer_vector(name).weight)).second) << name;
  }
}

TEST(Fingerprint, NoticesABitOfAnyTensorButTheBias) {
  for (const std::string& name : layer_vectors()) {
    Weight weight = load_layer_vector(name).weight;
    const uint64_t before = fingerprint(weight);
    for_each_tensor(weight, [&](std::string_view field, Tensor& tensor) {
      if (!tensor) return;
      tensor = tensor.clone();
      *tensor.mutable_data() ^= std::byte{1};
      EXPECT_EQ(fingerprint(weight) == before, field == "bias") << name << ' ' << field;
      *tensor.mutable_data() ^= std::byte{1};
    });
  }
}

TEST(Fingerprint, SurvivesConcatenationWithOtherTables) {
  for (const std::string& name : layer_vectors()) {
    const Weight weight = load_layer_vector(name).weight;
    const int64_t outputs = weight.out_features;
    if (outputs != weight.codes.channels) continue;
    Weight other = weight;
    if (weight.scale && weight.scale.values.dtype() != DType::kU8) {
      other.scale.values = weight.scale.values.to_float().clone();
      *other.scale.values.mutable_data<float>() *= 2;
    }
    const Weight both = concat(std::array{other, weight});
    EXPECT_EQ(fingerprint(shard(both, 0, outputs, 2 * outputs, one_thread())), fingerprint(weight))
        << name;
  }
}

TEST(ModuleWriter, GivesBackTheTensorsThatOtherLibrariesWrote) {
  for (const char* name :
       {"gptq/v1_b4_g32_actorder", "gptq/v2_b8_g32", "gptq/planar_b5_g32", "awq/gemm_g128",
        "compressed-tensors/w4_g32_asym_n36", "compressed-tensors/w4_g64_actorder_bf16",
        "compressed-tensors/w8_channel", "fp8/block128_multiply_partial"}) {
    const LayerVector vector = load_layer_vector(name);
    TensorMap expected = vector.tensors;
    expected.erase("bias");
    const TensorMap written =
        write_module(vector.weight, Config::parse(vector.config), "layer", one_thread())
            .value_or(TensorMap{});
    EXPECT_EQ(written.size(), expected.size()) << name;
    for (const auto& [leaf, tensor] : written) {
      EXPECT_TRUE(tensor == expected[leaf]) << name << ' ' << leaf << ' ' << tensor.describe();
    }
  }
}

TEST(ModuleWriter, WritesAnyWeightExactlyOrNotAtAll) {
  for (const std::string& name : layer_vectors()) {
    const Weight weight = load_layer_vector(name).weight;
    for (const char* other : {"gptq/v1_b4_g128_sym", "awq/gemm_g128", "fp8/block_e8m0_scale",
                              "compressed-tensors/w4_g128_sym", "compressed-tensors/nvfp4"}) {
      const std::string config = load_layer_vector(other).config;
      if (const auto tensors = write_module(weight, Config::parse(config), "layer", one_thread())) {
        EXPECT_TRUE(dense_of(read_layer(*tensors, config)) == dense_of(weight)) << name << other;
      }
    }
  }
}

}  // namespace
}  // namespace bitkiln::testing
