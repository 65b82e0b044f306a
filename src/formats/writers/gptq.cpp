#include "formats/writers/gptq.hpp"

#include <algorithm>
#include <cctype>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "formats/planes.hpp"
#include "formats/shuffle.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

// A pattern for this name alone.
std::string pattern_for(std::string_view name) {
  std::string pattern;
  for (const char letter : name) {
    if (letter != '_' && std::ispunct(static_cast<unsigned char>(letter)) != 0) pattern += '\\';
    pattern += letter;
  }
  return pattern + "$";
}

void check_fits(const Weight& weight, std::string_view format) {
  const Codes& codes = weight.codes;
  const ScaleTable& scale = weight.scale;
  const bool plain_codes = codes.element == Element::kInteger && codes.runs.size() == 1 &&
                           codes.runs.front().bits >= 2 && codes.channels == weight.out_features &&
                           codes.columns() == weight.in_features;
  const bool plain_scales = scale.values.shape() == Shape{codes.channels, weight.groups} &&
                            is_float(scale.values.dtype()) && !scale.divides &&
                            !weight.outer_scale && !weight.final_scale && !weight.offset &&
                            weight.rounding == Rounding::kNone;
  if (!plain_codes || !plain_scales || weight.before != InputTransform{} ||
      weight.after != OutputTransform{}) {
    fail("GPTQ holds only integer codes of one width, with a scale to each group and no transform");
  }
  const int bits = codes.runs.front().bits;
  if (bits >= 5 && bits <= 7 && format != "gptq_p") {
    fail("{} bits need the format gptq_p, not {}", bits, format);
  }
  if (has_several_planes(bits) && !fills_gptq_words(weight.in_features, codes.channels, bits)) {
    fail("at {} bits, GPTQ needs multiples of 32 inputs and outputs, not {} and {}", bits,
         weight.in_features, codes.channels);
  }
}

// uint8 [G, N], as stored.
Tensor stored_zero_points(const Weight& weight, bool minus_one, const Threads& threads) {
  const CodeRun& run = weight.codes.runs.front();
  Tensor table = Tensor::zeros(DType::kU8, {weight.codes.channels, weight.groups});
  for (int64_t i = 0, count = table.size(); i < count; ++i) {
    const int zero = weight.zero_points ? weight.zero_points.data<uint8_t>()[i] : run.zero_point;
    table.mutable_data<uint8_t>()[i] = (zero - (minus_one ? 1 : 0)) & ((1 << run.bits) - 1);
  }
  return transposed(table, threads);
}

Json settings_of(const RoundingScheme& scheme) {
  Json settings = Json::object();
  settings.add("bits", Json::number(scheme.bits));
  settings.add("group_size", Json::number(scheme.group_size));
  settings.add("sym", Json::boolean(scheme.symmetric));
  return settings;
}

}  // namespace

bool fills_gptq_words(int64_t in_features, int64_t out_features, int bits) {
  const int64_t run = has_several_planes(bits) ? 32 : 32 / bits;
  return in_features % run == 0 && out_features % run == 0;
}

std::string_view gptq_format_for(const RoundingScheme& usual, const LayerSchemes& layers) {
  const auto any = [&](bool (*has)(const RoundingScheme&)) {
    return has(usual) || std::ranges::any_of(layers, has, &LayerSchemes::value_type::second);
  };
  if (any([](const RoundingScheme& s) { return s.bits >= 5 && s.bits <= 7; })) return "gptq_p";
  // Readers of the older format disagree on a zero point of 0, and on every one at 3 bits.
  return any([](const RoundingScheme& s) { return !s.symmetric || s.bits == 3; }) ? "gptq_v2"
                                                                                  : "gptq";
}

Json gptq_config(const RoundingScheme& usual, const LayerSchemes& layers,
                 const std::vector<std::string>& dense_modules) {
  Json config = Json::object();
  config.add("quant_method", Json::string("gptq"));
  config.add("checkpoint_format", Json::string(std::string(gptq_format_for(usual, layers))));
  for (const Json& setting : settings_of(usual).items) config.add(setting.key, setting);
  config.add("desc_act", Json::boolean(false));
  config.add("lm_head", Json::boolean(false));
  config.add("pack_dtype", Json::string("int32"));
  Json rules = Json::object();
  for (const std::string& module : dense_modules)
    rules.add("-:" + pattern_for(module), Json::object());
  for (const auto& [module, scheme] : layers) {
    if (scheme != usual) rules.add("+:" + pattern_for(module), settings_of(scheme));
  }
  if (!rules.items.empty()) config.add("dynamic", rules);
  return config;
}

TensorMap gptq_outlines(int64_t in_features, int64_t out_features, int bits, int64_t groups,
                        DType scale_type) {
  return {
      {"qweight", Tensor::outline(DType::kI32, {ceil_div(in_features * bits, 32), out_features})},
      {"qzeros", Tensor::outline(DType::kI32, {groups, ceil_div(out_features * bits, 32)})},
      {"scales", Tensor::outline(scale_type, {groups, out_features})},
      {"g_idx", Tensor::outline(DType::kI32, {in_features})}};
}

TensorMap gptq_tensors(const Weight& weight, std::string_view format, const Threads& threads) {
  check_fits(weight, format);
  const int bits = weight.codes.runs.front().bits;
  const auto as_stored = [&](const Tensor& words) {
    return (format == "gptq_p" ? planes_from_fields(words, bits, threads) : words)
        .reinterpret(DType::kI32, words.shape());
  };
  const Tensor zero_points = stored_zero_points(weight, format == "gptq", threads);
  TensorMap tensors{{"qweight", transposed(as_stored(weight.codes.words), threads)},
                    {"qzeros", as_stored(packed_fields(zero_points, bits, threads))},
                    {"scales", transposed(weight.scale.values, threads)},
                    {"g_idx", weight.group_of}};
  if (weight.bias) tensors["bias"] = weight.bias;
  return tensors;
}

}  // namespace bitkiln
