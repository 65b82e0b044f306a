#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// 4-bit floats, two to a byte with the even input in the low nibble. Scales are plain row-major.
//
//   NVFP4 (ModelOpt)  weight [N, K/2]; weight_scale e4m3 [N, K/16], times any weight_scale_2.
//                     With AWQ, pre_quant_scale [K] multiplies the input
//   MXFP4 (gpt-oss)   weight_blocks [N, K/32, 16]; weight_scales e8m0 [N, K/32]
//   MXFP4 (DeepSeek)  weight [N, K/2]; scale e8m0 [N, K/32]
namespace bitkiln {
namespace {
namespace fp4_reader {

constexpr int64_t kNvfp4Group = 16;

ModuleSummary summarize_nvfp4(const Module& module) {
  const Tensor& codes = module.outline("weight", kFloat4Types, 2);
  ModuleSummary summary = summary_of("nvfp4", 4, kNvfp4Group, codes.dim(0), 2 * codes.dim(1));
  module.expect("weight_scale", {DType::kE4M3},
                {codes.dim(0), count_groups(summary.in_features, kNvfp4Group)},
                describe_layout(summary));
  if (module.has("weight_scale_2")) module.expect_one_element("weight_scale_2", kFloatTypes);
  if (module.has("pre_quant_scale"))
    module.expect("pre_quant_scale", kFloatTypes, {summary.in_features});
  return summary;
}

Weight read_nvfp4_tables(const Module& module, const ModuleSummary& summary,
                         const Threads& /*threads*/) {
  Weight weight = blank_weight(summary, Element::kE2M1);
  weight.scale.values = module.load("weight_scale");
  if (module.has("weight_scale_2")) {
    weight.outer_scale = single_scale(module.load("weight_scale_2"), summary.out_features);
  }
  if (module.has("pre_quant_scale")) weight.before.scales = module.load("pre_quant_scale");
  return weight;
}

bool is_in_blocks(const Module& module) { return module.settings.method == "mxfp4"; }

std::string_view mx_scales_name(const Module& module) {
  const std::string_view found =
      only_one_of(module, {"weight_scales", "weight_scale_inv", "weight_scale", "scale"});
  return is_in_blocks(module) ? "weight_scales" : found;
}

ModuleSummary summarize_mxfp4(const Module& module) {
  only_one_of(module, {"weight_blocks", "weight"});
  const Tensor& codes = is_in_blocks(module) ? module.outline("weight_blocks", kFloat4Types, 3)
                                             : module.outline("weight", kFloat4Types, 2);
  const int64_t channels = codes.dim(0);
  if (is_in_blocks(module)) {
    module.expect("weight_blocks", kFloat4Types, {channels, codes.dim(1), kMxGroup / 2});
  }
  ModuleSummary summary = summary_of("mxfp4", 4, kMxGroup, channels, 2 * (codes.size() / channels));
  module.expect(mx_scales_name(module), kExponentTypes,
                {channels, count_groups(summary.in_features, kMxGroup)},
                "MXFP4 with " + describe_layout(summary));
  return summary;
}

Weight read_mxfp4_tables(const Module& module, const ModuleSummary& summary,
                         const Threads& /*threads*/) {
  Weight weight = blank_weight(summary, Element::kE2M1);
  weight.scale.values = load_scales(module, mx_scales_name(module));
  return weight;
}

CodePlace find_codes(const Module& module) {
  return {is_in_blocks(module) ? "weight_blocks" : "weight", 0};
}

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return word_rows(module.load(find_codes(module).tensor), 4 * codes.columns(), threads);
}

}  // namespace fp4_reader
}  // namespace

extern const Reader kNvfp4Reader{fp4_reader::summarize_nvfp4,
                                 fp4_reader::read_nvfp4_tables,
                                 fp4_reader::find_codes,
                                 fp4_reader::read_codes,
                                 {"weight", "weight_scale", "weight_scale_2", "pre_quant_scale"}};
extern const Reader kMxfp4Reader{
    fp4_reader::summarize_mxfp4,
    fp4_reader::read_mxfp4_tables,
    fp4_reader::find_codes,
    fp4_reader::read_codes,
    {"weight", "weight_blocks", "weight_scales", "weight_scale_inv", "weight_scale", "scale"}};

}  // namespace bitkiln
