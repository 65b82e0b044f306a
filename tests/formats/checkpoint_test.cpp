#include "formats/checkpoint.hpp"
#include "quantize/quantization.hpp"
#include "quantize/round_to_nearest.hpp"

#include "formats/containers/mapped_file.hpp"
#include "formats/writers/conversion.hpp"
#include "support/assertions.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::testing {
namespace {

namespace fs = std::filesystem;

TensorMap prefixed(const std::string& prefix, const TensorMap& tensors) {
  TensorMap result;
  for (const auto& [name, tensor] : tensors) result[prefix + name] = tensor;
  return result;
}

std::string file_with(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 1);
}

class Directory : public ::testing::Test {
 protected:
  void save(const std::string& name, const TensorMap& tensors) const {
    SafetensorsWriter file(root_ / name, tensors);
    for (const auto& [key, tensor] : tensors) file.append(key, tensor);
    file.finish();
  }

  void save_config(const std::string& config) const {
    directory_.write("config.json", R"({"quantization_config": )" + config + "}");
  }

  // The one layer, with its scales in another shard than the rest.
  void save_shards() const {
    TensorMap first = prefixed("layer.", layer_.tensors);
    save("m-00002-of-00002.safetensors",
         {{"layer.scales", first.extract("layer.scales").mapped()}});
    save("m-00001-of-00002.safetensors", first);
    save_config(layer_.config);
  }

  void save_index(const std::string& file_of_scales) const {
    directory_.write(
        "model.safetensors.index.json",
        R"({"metadata": {}, "weight_map": {"layer.qweight": "m-00001-of-00002.safetensors",
                         "layer.scales": ")" +
            file_of_scales + "\"}}");
  }

  Checkpoint converted(const Conversion& plan) const {
    fs::create_directory(root_ / "out");
    SafetensorsWriter file(root_ / "out/model.safetensors", plan.outlines);
    for (const Conversion::Step& step : plan.steps) step.run(file, own_threads());
    file.finish();
    directory_.write("out/config.json", plan.model_config->dump());
    return Checkpoint(root_ / "out");
  }

  bool reads_the_layer() const {
    return Checkpoint(root_).read("layer", one_thread()) == layer_.weight;
  }

  ::testing::AssertionResult is_refused(std::initializer_list<std::string_view> words) const {
    return refuses([&] { reads_the_layer(); }, words);
  }

  const TemporaryDirectory directory_;
  const fs::path& root_ = directory_.path();
  const LayerVector layer_ = load_layer_vector("gptq/v1_b4_g32_actorder");
};

class EveryCheckpoint : public Directory, public ::testing::WithParamInterface<std::string> {};

TEST_P(EveryCheckpoint, IsReadSummarizedAndDequantized) {
  const LayerVector vector = load_layer_vector(GetParam());
  TensorMap tensors = prefixed("layer.", vector.tensors);
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors)
    bytes += name == "layer.ggml_type" || name.ends_with("put.weight") ? 0 : tensor.bytes();
  tensors["wte.weight"] = vector.x;
  save("model.safetensors", tensors);
  save_config(vector.config);

  const Checkpoint checkpoint(root_);
  EXPECT_EQ(checkpoint.modules(), std::vector<std::string>{"layer"});
  EXPECT_TRUE(checkpoint.read("layer", own_threads()) == vector.weight);
  const ModuleSummary summary = checkpoint.summarize("layer");
  EXPECT_EQ(summary.in_features, vector.weight.in_features);
  EXPECT_EQ(summary.out_features, vector.weight.out_features);
  EXPECT_EQ(summary.bytes, bytes);

  const Checkpoint dense = converted(plan_dequantization(checkpoint, DType::kF32));
  EXPECT_EQ(dense.config_json(), "{}");
  EXPECT_EQ(dense.tensors().size(), vector.weight.bias ? 3 : 2);
  EXPECT_TRUE(dense.tensors().at("layer.weight").load() == dense_of(vector.weight));
  EXPECT_TRUE(dense.tensors().at("wte.weight").load() == vector.x);
}

INSTANTIATE_TEST_SUITE_P(Layers, EveryCheckpoint, ::testing::ValuesIn(layer_vectors()),
                         [](const auto& vector) { return test_name_of(vector.param); });

TEST_F(Directory, ReadsShardsWithOrWithoutAnIndex) {
  save_shards();
  directory_.write("._m.safetensors", "left by another system");
  EXPECT_TRUE(reads_the_layer());
  save_index("m-00002-of-00002.safetensors");
  EXPECT_TRUE(reads_the_layer());
}

TEST_F(Directory, FollowsTheLinksOfAHubCache) {
  save_shards();
  fs::create_directory(root_ / "snapshot");
  for (const char* name :
       {"config.json", "m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"}) {
    fs::create_symlink(fs::path("..") / name, root_ / "snapshot" / name);
  }
  EXPECT_TRUE(Checkpoint(root_ / "snapshot").read("layer", one_thread()) == layer_.weight);
  fs::remove(root_ / "m-00002-of-00002.safetensors");
  EXPECT_TRUE(refuses([&] { Checkpoint{root_ / "snapshot"}; }, {"m-00002", "symbolic link"}));
}

TEST_F(Directory, ReadsMisalignedTensors) {
  save("aligned", prefixed("layer.", layer_.tensors));
  const MappedFile file = map_file(root_ / "aligned");
  const std::string header(safetensors_header(file.bytes, ""));
  directory_.write("model.safetensors",
                   file_with(header + " ", 0) + std::string(file.bytes.substr(8 + header.size())));
  save_config(layer_.config);
  EXPECT_TRUE(reads_the_layer());
}

TEST_F(Directory, TakesTheFirstConfigFile) {
  save_shards();
  directory_.write("config.json", "{}");
  EXPECT_TRUE(is_refused({"no quantization config", "layer"}));
  directory_.write("hf_quant_config.json", R"({"quantization": {"quant_algo": "FP8"}})");
  EXPECT_EQ(Config::parse(Checkpoint(root_).config_json()).method(), "modelopt");
  save_config(R"({"bits": 8})");
  EXPECT_EQ(Checkpoint(root_).config_json(), R"({"bits": 8})");
  directory_.write("quant_config.json", R"({"bits": 9})");
  EXPECT_TRUE(is_refused({"quant_config.json", "bits is 9"}));
  directory_.write("quantize_config.json", layer_.config);
  EXPECT_TRUE(reads_the_layer());
}

TEST_F(Directory, KnowsExl2WithoutAConfig) {
  const LayerVector exl2 = load_layer_vector("exl2/b4_g128");
  save("output.safetensors", prefixed("layer.", exl2.tensors));
  EXPECT_TRUE(Checkpoint(root_).read("layer", one_thread()) == exl2.weight);
}

TEST_F(Directory, ListsStackedExpertsOneByOne) {
  const LayerVector vector = load_layer_vector("fp4/mxfp4_blocks");
  const Tensor bias = random_normal(DType::kBF16, {20, 2});
  save("model.safetensors",
       {{"mlp.experts.down_blocks",
         vector.tensors.at("weight_blocks").reinterpret(DType::kU8, {20, 2, 4, 16})},
        {"mlp.experts.down_scales",
         vector.tensors.at("weight_scales").reinterpret(DType::kU8, {20, 2, 4})},
        {"mlp.experts.down_bias", bias}});
  save_config(vector.config);
  const Checkpoint checkpoint(root_);
  ASSERT_EQ(checkpoint.modules().size(), 20);
  const Weight expert = checkpoint.read("mlp.experts.13.down", one_thread());
  const Tensor whole = dense_of(vector.weight);
  EXPECT_TRUE(dense_of(expert) ==
              Tensor::view(DType::kF32, {2, 128}, whole.data<float>() + 26 * 128));
  EXPECT_EQ(expert.bias.float_at(1), bias.float_at(27));

  const Checkpoint dense = converted(plan_dequantization(checkpoint, DType::kF32));
  const Tensor stack = dense.tensors().at("mlp.experts.down").load();
  ASSERT_EQ(stack.shape(), (Shape{20, 128, 2}));
  for (int64_t k = 0; k < 128; ++k) {
    EXPECT_EQ(stack.float_at((13 * 128 + k) * 2 + 1), whole.float_at(27 * 128 + k));
  }
  EXPECT_TRUE(dense.tensors().at("mlp.experts.down_bias").load() == bias);
}

TEST_F(Directory, DequantizesToTheSizeBeforePadding) {
  save("model.safetensors", prefixed("layer.", load_layer_vector("exl3/exl3_b4_mcg").tensors));
  directory_.write("config.json", R"({"hidden_size": 96, "vocab_size": 200, "dtype": "bfloat16"})");
  EXPECT_EQ(plan_dequantization(Checkpoint(root_), {}).outlines.at("layer.weight").describe(),
            "bfloat16 [200, 96]");
}

TEST_F(Directory, QuantizesTheLinearLayersOfBlocks) {
  const Tensor matrix = random_normal(DType::kBF16, {64, 96});
  save("model.safetensors", {{"embed.weight", matrix},
                             {"layers.0.up.weight", matrix},
                             {"layers.0.mlp.gate.weight", matrix},
                             {"lm_head.weight", matrix},
                             {"layers.0.odd.weight", random_normal(DType::kF16, {3, 96})}});
  directory_.write("config.json", "{}");
  const Checkpoint dense(root_);
  for (int bits = 2; bits <= 8; ++bits) {
    for (const bool symmetric : {true, false}) {
      const RoundingScheme scheme{bits, 64, symmetric};
      const Checkpoint quantized = converted(plan_quantization(dense, scheme));
      EXPECT_EQ(quantized.modules(), std::vector<std::string>{"layers.0.up"});
      EXPECT_TRUE(quantized.read("layers.0.up", one_thread()) ==
                  round_to_nearest(matrix, {}, scheme, one_thread()));
      EXPECT_TRUE(Config::parse(quantized.config_json()).settings("layers.0.odd").skipped);
      fs::remove_all(root_ / "out");
    }
  }
}

TEST_F(Directory, NamesWhatIsWrongWithADownload) {
  EXPECT_TRUE(is_refused({"no safetensors file"}));
  directory_.write("pytorch_model.bin", "PK");
  EXPECT_TRUE(is_refused({"pickle", "pytorch_model.bin"}));
  save_shards();
  const std::string last = "m-00002-of-00002.safetensors";
  fs::resize_file(root_ / last, fs::file_size(root_ / last) - 1);
  EXPECT_TRUE(is_refused({last, "truncated", "layer.scales"}));
  fs::resize_file(root_ / last, 20);
  EXPECT_TRUE(is_refused({last, "truncated"}));
  directory_.write(last, "");
  EXPECT_TRUE(is_refused({last, "empty"}));
  directory_.write(last, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
  EXPECT_TRUE(is_refused({last, "Git LFS"}));
  fs::remove(root_ / last);
  EXPECT_TRUE(is_refused({last, "missing"}));
  save_index(last);
  EXPECT_TRUE(is_refused({"index.json", last, "missing"}));
  save_index("m-00001-of-00002.safetensors");
  EXPECT_TRUE(is_refused({"layer.scales", "no such tensor"}));
}

TEST_F(Directory, KeepsAnIndexInsideItsCheckpoint) {
  save_shards();
  const fs::path inside = root_ / "m-00002-of-00002.safetensors";
  for (const fs::path& name : {inside, ".." / root_.filename() / inside.filename()}) {
    save_index(name);
    EXPECT_TRUE(is_refused({"not a file inside"}));
  }
}

TEST_F(Directory, NoticesAModuleThatLostItsCodes) {
  TensorMap tensors = prefixed("layer.", layer_.tensors);
  tensors.erase("layer.qweight");
  tensors["norm.weight"] = layer_.x;
  save("model.safetensors", tensors);
  save_config(layer_.config);
  EXPECT_TRUE(is_refused({"layer:", "qweight is missing"}));
  EXPECT_TRUE(refuses([&] { Checkpoint(root_).summarize("norm"); }, {"norm is not quantized"}));
  EXPECT_TRUE(refuses([&] { Checkpoint(root_).summarize("other"); }, {"no quantized module"}));
}

TEST_F(Directory, CountsTensorsBeforeItParsesThem) {
  std::string entries;
  for (int64_t i = 0; i <= kMaxTensors; ++i) entries += R"("data_offsets":)";
  directory_.write("m.safetensors", file_with(entries, 0));
  EXPECT_TRUE(is_refused({"more tensors than the limit of 3000000"}));
  directory_.write("model.safetensors.index.json", entries);
  EXPECT_TRUE(is_refused({"index.json has more tensors than the limit"}));
}

TEST_F(Directory, TakesAFloatWeightForDenseDespiteALeftoverScale) {
  save("model.safetensors", {{"head.weight", layer_.x}, {"head.weight_scale", layer_.x}});
  save_config(R"({"quant_method": "fp8"})");
  EXPECT_TRUE(Checkpoint(root_).modules().empty());
}

TEST_F(Directory, ConvertsTheTransposedWeightsOfGpt2) {
  // Each output's weights lie on a grid of 8 bits, with a step of its own.
  Tensor matrix = Tensor::zeros(DType::kF32, {64, 32});
  for (int64_t i = 0; i < matrix.size(); ++i) {
    const int64_t code = i < 32 ? -128 : i * 37 % 255 - 127;
    matrix.mutable_data<float>()[i] = static_cast<float>(code * (1 + i % 32)) / 1024;
  }
  save("model.safetensors", {{"h.0.mlp.c_fc.weight", matrix}});
  directory_.write("config.json", R"({"model_type": "gpt2"})");
  const Checkpoint dense(root_);
  converted(plan_quantization(dense, {.bits = 8}));
  fs::rename(root_ / "out", root_ / "quantized");
  const Checkpoint quantized(root_ / "quantized");
  EXPECT_EQ(quantized.summarize("h.0.mlp.c_fc").in_features, 64);
  const Checkpoint again = converted(plan_dequantization(quantized, DType::kF32));
  EXPECT_EQ(relative_error(again.tensors().at("h.0.mlp.c_fc.weight").load(), matrix), 0);
}

TEST_F(Directory, RefusesTwoModelsInOne) {
  save_shards();
  save("other.safetensors", {{"layer.scales", layer_.x}});
  EXPECT_TRUE(is_refused({"different tensors named layer.scales"}));
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const auto refused = [](const std::string& entries, size_t bytes,
                          std::initializer_list<std::string_view> words) {
    return refuses([&] { parse_safetensors(file_with("{" + entries + "}", bytes), {}, "f"); },
                   words);
  };
  const auto entry = [](std::string_view name, std::string_view shape, int begin, int end) {
    return text(R"("{}": {{"dtype": "F16", "shape": {}, "data_offsets": [{}, {}]}})", name, shape,
                begin, end);
  };
  const std::string first = entry("a", "[2]", 0, 4) + ",";
  EXPECT_TRUE(refused(first + entry("b", "[2]", 2, 6), 6, {"a and b overlap"}));
  EXPECT_TRUE(refused(first + entry("b", "[2]", 6, 10), 10, {"bytes 4 to 6"}));
  EXPECT_TRUE(refused(first + entry("a", "[2]", 4, 8), 8, {"twice"}));
  EXPECT_TRUE(refused(entry("a", "[2]", 0, 4), 5, {"after its last tensor"}));
  EXPECT_TRUE(refused(entry("a", "[3]", 0, 4), 4, {"tensor a", "float16 [3]", "[0, 4]"}));
  EXPECT_TRUE(refused(entry("a", "[-2]", 0, 4), 4, {"[-2]"}));
  EXPECT_TRUE(refused(entry("a", "[4294967296, 4294967296]", 0, 0), 0, {"4294967296"}));
  EXPECT_TRUE(refused(entry("a", "[1,1,1,1,1,1,1,1,1]", 0, 2), 2, {"9 dimensions"}));
  EXPECT_TRUE(refused(R"("a": {"dtype": "F24"})", 0, {"F24"}));
  EXPECT_TRUE(
      refuses([] { parse_safetensors("<!DOCTYPE html>", {}, "f"); }, {"not a safetensors"}));
}

TEST(Safetensors, CountsFourBitFloatsInPairs) {
  const std::string bytes =
      file_with(R"({"a": {"dtype": "F4", "shape": [2, 6], "data_offsets": [0, 6]}})", 6);
  EXPECT_EQ(parse_safetensors(bytes, {}, "f").tensors.at("a").outline.describe(),
            "float4_e2m1fn_x2 [2, 3]");
}

}  // namespace
}  // namespace bitkiln::testing
