#include "formats/config/config.hpp"

#include "formats/containers/mapped_file.hpp"
#include "formats/json.hpp"
#include "support/assertions.hpp"

namespace bitkiln::testing {
namespace {

Settings settings_of(std::string_view json, std::string_view module = "layer") {
  return Config::parse(json).settings(module);
}

::testing::AssertionResult is_refused(const std::string& json,
                                      std::initializer_list<std::string_view> words) {
  return refuses([&] { settings_of(json); }, words);
}

TEST(Config, ResolvesAsGptqModelDoes) {
  const Json file = parse_json_object(map_file(test_data("vectors/config/cases.json")).bytes, "");
  const std::vector<Json>& cases = file.find("cases")->items;
  ASSERT_EQ(cases.size(), 15);
  for (const Json& entry : cases) {
    SCOPED_TRACE(entry.dump());
    const Settings settings =
        settings_of(entry.find("config")->dump(), entry.find("module")->scalar);
    const Json& expected = *entry.find("expected");
    EXPECT_EQ(settings.skipped, expected.find("skip")->truth());
    if (settings.skipped) continue;
    EXPECT_EQ(settings.method, expected.find("method")->scalar);
    EXPECT_EQ(settings.format, expected.find("format")->scalar);
    EXPECT_EQ(settings.bits, expected.find("bits")->integer());
    EXPECT_EQ(settings.group_size, expected.find("group_size")->integer());
    EXPECT_EQ(settings.symmetric.value_or(true), expected.find("sym")->truth());
  }
}

TEST(Config, ReadsFilesAsEditorsSaveThem) {
  const Settings settings = settings_of(
      "\xEF\xBB\xBF{\r\n \"Quant_Method\": \"GPTQ\",\r\n \"BITS\": \"8\", \"group_size\": 32.0,\r\n"
      " \"format\": null, \"Checkpoint_Format\": \"GPTQ_V2\", \"sym\": \"False\", \"dynamic\": "
      "null,"
      " \"pack_dtype\": \"torch.int16\", \"limit\": [-Infinity, NaN], \"note\": \"NaN\"}\r\n");
  EXPECT_EQ(settings.method, "gptq");
  EXPECT_EQ(settings.format, "gptq_v2");
  EXPECT_EQ(settings.bits, 8);
  EXPECT_EQ(settings.group_size, 32);
  EXPECT_EQ(settings.symmetric, false);
  EXPECT_EQ(settings.word_type, DType::kI16);
}

TEST(Config, KeepsJsonAsItWasWritten) {
  const std::string json = R"({"z": [1e-05, Infinity, null], "a": "x\"Infinity\\", "NaN": NaN})";
  EXPECT_EQ(parse_json_object(json, "").dump(), json);
}

TEST(Config, OverridesPerModule) {
  const Config config = Config::parse(R"({"group_size": 128, "dynamic": {
      "+:.*\\.(q|k|v)_proj": {"group_size": 32}, "(?!.*attn).*proj": {"bits": 8},
      ".*q_proj": {"bits": 2}, "-:.*\\.1\\.": {}}})");
  EXPECT_EQ(config.settings("layers.0.attn.q_proj").group_size, 32);
  EXPECT_EQ(config.settings("layers.0.attn.q_proj").bits, 4);
  EXPECT_EQ(config.settings("layers.0.attn.o_proj").group_size, 128);
  EXPECT_EQ(config.settings("layers.0.mlp.up_proj").bits, 8);
  EXPECT_TRUE(config.settings("layers.1.attn.q_proj").skipped);
}

TEST(Config, OneOddWidthMakesAllPlanar) {
  EXPECT_EQ(settings_of(R"({"bits": 3, "dynamic": {"other": {"bits": 5}}})").format, "gptq_p");
}

TEST(Config, RotatesOnlyDownProjections) {
  const Config config = Config::parse(R"({"rotation": "hadamard"})");
  EXPECT_TRUE(config.settings("layers.0.mlp.down_proj").rotated);
  EXPECT_FALSE(config.settings("layers.0.mlp.up_proj").rotated);
}

TEST(Config, RanksCompressedTensorsTargets) {
  const Config config = Config::parse(R"({"quant_method": "compressed-tensors",
      "format": "mixed-precision", "ignore": ["lm_head", "re:.*gate$"], "config_groups": {
      "a": {"targets": ["Linear"], "weights": {}},
      "b": {"targets": ["re:m.*up"], "weights": {"num_bits": 2, "group_size": -1}},
      "c": {"targets": ["re:.*up", "re:.*gate"], "weights": {"num_bits": 3, "group_size": 32}},
      "d": {"targets": ["mlp.1.up"], "weights": {"num_bits": 4}, "format": "pack-quantized"}}})");
  EXPECT_EQ(config.settings("attn").bits, 8);
  EXPECT_EQ(config.settings("attn").strategy, "tensor");
  EXPECT_EQ(config.settings("mlp.0.up").bits, 3);
  EXPECT_EQ(config.settings("mlp.0.up").strategy, "group");
  EXPECT_EQ(config.settings("mlp.1.up").format, "pack-quantized");
  EXPECT_TRUE(config.settings("mlp.gate").skipped);
  EXPECT_TRUE(config.settings("lm_head").skipped);
}

TEST(Config, RefusesOtherLayouts) {
  EXPECT_TRUE(is_refused(R"({"checkpoint_format": "Marlin"})", {"marlin"}));
  EXPECT_TRUE(is_refused(R"({"quant_method": "awq", "version": "marlin"})", {"marlin"}));
  EXPECT_TRUE(is_refused(R"({"is_marlin_format": true})", {"marlin"}));
  EXPECT_TRUE(is_refused(R"({"quant_method": "hqq"})", {"hqq"}));
  EXPECT_TRUE(is_refused(R"({"quant_method": "hqq"})", {"hqq", "gptq"}));
  EXPECT_TRUE(is_refused(R"({"format": "gptq_v3"})", {"gptq_v3"}));
  EXPECT_TRUE(is_refused(R"({"quant_method": "modelopt", "quant_algo": "W4A8_NVFP4_FP8"})",
                         {"w4a8_nvfp4_fp8"}));
  const std::string compressed = R"({"quant_method": "compressed-tensors", )";
  EXPECT_TRUE(is_refused(compressed + R"("format": "marlin-24"})", {"marlin-24"}));
  EXPECT_TRUE(is_refused(compressed + R"("transform_config": {"a": 1}})", {"transform_config"}));
  EXPECT_TRUE(is_refused(compressed + R"("sparsity_config": {"format": "sparse-24-bitmask"}})",
                         {"sparse-24-bitmask"}));
}

TEST(Config, NamesABadValue) {
  EXPECT_TRUE(is_refused(R"({"bits": 4.5})", {"bits", "4.5"}));
  EXPECT_TRUE(is_refused(R"({"group_size": 0})", {"group_size is 0"}));
  EXPECT_TRUE(is_refused(R"({"sym": "maybe"})", {"sym", "maybe"}));
  EXPECT_TRUE(is_refused(R"({"rotation": "givens"})", {"givens"}));
  EXPECT_TRUE(is_refused(R"({"dynamic": {"+:a(b": {}}})", {"a(b", "position"}));
  EXPECT_TRUE(is_refused("{\n\"bits\": 4,\n}", {"not valid JSON", "line 3"}));
  EXPECT_TRUE(is_refused("[]", {"not a JSON object"}));
}

TEST(Config, HasLimits) {
  EXPECT_TRUE(is_refused(R"({"a": )" + std::string(100'000, '['), {"64 levels"}));
  EXPECT_TRUE(is_refused(std::string(kMaxConfigBytes + 1, ' '), {"limit"}));
  std::string many = R"({"a": [)";
  for (int64_t i = 0; i < kMaxJsonValues; ++i) many += "0,";
  EXPECT_TRUE(is_refused(many + "0]}", {"more than 500000 values"}));
  EXPECT_TRUE(
      refuses([] { settings_of(R"({"dynamic": {"(a+)+$": {}}})", std::string(60, 'a') + "!"); },
              {"(a+)+$", "too much work"}));
}

}  // namespace
}  // namespace bitkiln::testing
