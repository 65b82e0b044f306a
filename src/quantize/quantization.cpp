#include "quantize/quantization.hpp"

#include "base/error.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"
#include "formats/writers/gptq.hpp"
#include "quantize/layer_choice.hpp"
#include "quantize/round_to_nearest.hpp"

namespace bitkiln {
namespace {

constexpr std::string_view kWeightSuffix = ".weight";

void add_module(Conversion& plan, const std::string& module, const StoredTensor& dense,
                bool is_transposed, const RoundingScheme& scheme, std::string_view format) {
  const int64_t columns = dense.outline.dim(is_transposed ? 0 : 1);
  const int64_t channels = dense.outline.dim(is_transposed ? 1 : 0);
  const int64_t groups = count_groups(columns, scheme.group_size);
  for (const auto& [name, outline] :
       gptq_outlines(columns, channels, scheme.bits, groups, DType::kF16)) {
    plan.add_outline(text("{}.{}", module, name), outline);
  }
  const auto run = [=, &dense](SafetensorsWriter& file, const Threads& threads) {
    Weight weight;
    try {
      const Tensor matrix = is_transposed ? transposed(dense.load(), threads) : dense.load();
      weight = round_to_nearest(matrix, {}, scheme, threads);
    } catch (const Error& error) {
      fail<FormatError>("{}{}: {}", module, kWeightSuffix, error.what());
    }
    for (const auto& [name, tensor] : gptq_tensors(weight, format, threads)) {
      file.append(text("{}.{}", module, name), tensor);
    }
  };
  plan.steps.push_back({dense.outline.bytes(), run});
  ++plan.converted_modules;
}

}  // namespace

Conversion plan_quantization(const Checkpoint& dense, RoundingScheme scheme,
                             const LayerRules& rules) {
  check_scheme(scheme);
  scheme.only_half_scales = true;
  if (!dense.modules().empty()) {
    fail("the model is quantized already ({}, for one); dequantize it first",
         dense.modules().front());
  }
  dense.check_nothing_is_left();
  const LayerChoice choice = choose_layers(candidates_of(dense), dense.model(), scheme, rules);
  const std::string_view format = gptq_format_for(scheme, choice.rounded);
  Conversion plan;
  plan.skipped_modules = choice.odd_sized;
  plan.model_config = read_model_config(dense);
  for (const auto& [name, tensor] : dense.tensors()) {
    const std::string module = name.substr(0, name.rfind('.'));
    if (name.ends_with(kWeightSuffix) && choice.rounded.contains(module)) {
      add_module(plan, module, tensor, dense.model().is_conv1d(module), choice.rounded.at(module),
                 format);
    } else {
      plan.copy(name, tensor);
    }
  }
  if (plan.converted_modules == 0 && !choice.skipped.empty()) fail("every layer is skipped");
  if (plan.converted_modules == 0) {
    fail(
        "the model has no layer to quantize: expected matrices named like "
        "model.layers.0.mlp.up_proj.weight, whose sizes fill whole words of {}-bit codes",
        scheme.bits);
  }
  plan.quantization_config = choice.config(scheme);
  if (plan.model_config) {
    plan.model_config->erase("quantization_config");
    plan.model_config->add("quantization_config", *plan.quantization_config);
  }
  return plan;
}

}  // namespace bitkiln
