#include "formats/read.hpp"

#include <algorithm>
#include <cmath>

#include "formats/config/rules.hpp"
#include "formats/online_transforms.hpp"
#include "formats/read_shard.hpp"
#include "formats/readers/readers.hpp"
#include "formats/shuffle.hpp"
#include "formats/tensor_names.hpp"

namespace bitkiln {
namespace {

int64_t true_size(const Reader& reader, std::string_view what, int64_t stored, int64_t stated) {
  if (stated == 0 || stated == stored) return stored;
  constexpr int64_t kMostPadding = 127;
  if (!reader.pads_features || stated < 0 || stated > stored || stored - stated > kMostPadding) {
    refuse("the tensors have {} {}, but the layer has {}", stored, what, stated);
  }
  return stated;
}

// GPTQModel gives its AWQ layers a g_idx, which says nothing new. check_group_index() makes sure.
bool has_spare_group_index(const Module& module) {
  return is_one_of(module.settings.method, {"awq", "paroquant", "qqq"}) && module.has("g_idx");
}

void check_group_index(const Module& module, const Weight& weight) {
  module.expect("g_idx", kIndexTypes, weight.group_of.shape());
  if (read_group_index(module, "g_idx", weight.groups) != weight.group_of) {
    refuse("g_idx reorders the groups, but {} has no act-order", module.settings.method);
  }
}

void refuse_unread_tensors(const Reader& reader, const Module& module) {
  for (const auto& [name, tensor] : module.tensors) {
    if (is_one_of(name, reader.tensors) || is_for_every_format(name)) continue;
    if (is_transform_matrix(module, name)) continue;
    if (name == "g_idx" && has_spare_group_index(module)) continue;
    refuse("the tensor {} is no part of the format {}, and may change what the weight means", name,
           module.settings.method);
  }
}

// The module with its matrices as [N, K]. Those for which `is_needed` is false become outlines.
template <class IsNeeded>
Module upright(Module module, const Threads& threads, const IsNeeded& is_needed) {
  for (auto& [name, stored] : module.tensors) {
    const Tensor outline = stored.outline;
    if (!module.is_transposed || outline.shape().size() != 2) continue;
    const auto turned = std::make_shared<const Tensor>(
        is_needed(name) ? transposed(stored.load(), threads) : Tensor{});
    stored = {Tensor::outline(outline.dtype(), {outline.dim(1), outline.dim(0)}), turned->data(),
              turned};
  }
  return module;
}

Tensor read_input_scales(const Module& module) {
  Tensor scales = module.load(kInputDivisors).to_float().clone();
  for (int64_t i = 0; i < scales.size(); ++i) {
    float& scale = scales.mutable_data<float>()[i];
    if (!std::isfinite(1 / scale)) refuse("entry {} of the activation's scales is {}", i, scale);
    scale = 1 / scale;
  }
  return scales;
}

// From the sizes that are stored to those of the layer.
ModuleSummary complete(const Reader& reader, const Module& module, ModuleSummary summary) {
  refuse_unread_tensors(reader, module);
  if (module.has(kInputDivisors)) {
    module.expect(kInputDivisors, kFloatTypes, {summary.in_features},
                  "the scales of the activation before this layer");
  }
  const int64_t channels = summary.out_features;
  int64_t outputs = module.options.out_features;
  summary.has_bias = module.has("bias");
  if (summary.has_bias && outputs == 0 && reader.pads_features) {
    const int64_t length = module.outline("bias", kFloatTypes, 1).dim(0);
    if (length < channels && channels - length < 128) outputs = length;
  }
  summary.in_features =
      true_size(reader, "inputs", summary.in_features, module.options.in_features);
  summary.out_features = true_size(reader, "outputs", channels, outputs);
  if (summary.has_bias) {
    const bool padded = module.outline("bias").shape() == Shape{channels};
    module.expect("bias", kFloatTypes, {padded ? channels : summary.out_features});
  }
  for (const auto& [name, tensor] : module.tensors) {
    if (describes_a_gguf_tensor(name) || is_transform_matrix(module, name)) continue;
    summary.bytes += tensor.outline.bytes();
  }
  for (const OnlineTransform& each : module.settings.transforms) transform_size(each, summary);
  return summary;
}

Weight read(const Module& module, const Threads& threads) {
  const Reader& reader = reader_for(module);
  const ModuleSummary stored = reader.summarize(module);
  const ModuleSummary layer = complete(reader, module, stored);
  Weight weight = reader.read_tables(module, stored, threads);
  weight.in_features = layer.in_features;
  weight.out_features = layer.out_features;
  if (layer.has_bias) {
    const Tensor bias = module.load("bias");
    weight.bias = Tensor::view(bias.dtype(), {layer.out_features}, bias.data()).clone();
  }
  if (module.has(kInputDivisors)) {
    if (weight.before.scales) refuse("both the layer and the activation before it scale its input");
    weight.before.scales = read_input_scales(module);
  }
  add_online_transforms(module, layer, weight);
  if (has_spare_group_index(module)) check_group_index(module, weight);
  collapse_uniform_zero_points(weight);

  Codes& codes = weight.codes;
  const Shape shape{codes.channels, codes.row_words()};
  const bool outline = module.options.without_codes || module.options.cut;
  // Zeros that nothing writes take no memory.
  codes.words =
      outline ? Tensor::zeros(DType::kU32, shape) : reader.read_codes(module, codes, threads);
  validate(weight);
  if (outline) codes.words = Tensor::outline(DType::kU32, shape);
  return module.options.cut ? read_shard(reader, module, std::move(weight), threads) : weight;
}

template <class Step>
auto naming_module(std::string_view name, const Step& step) {
  try {
    return step();
  } catch (const FormatError& error) {
    fail<FormatError>("{}: {}", name, error.what());
  }
}

}  // namespace

ModuleSummary summarize_module(const Module& module, std::string_view name) {
  return naming_module(name, [&] {
    const Module turned = upright(module, one_thread(), [](std::string_view) { return false; });
    const Reader& reader = reader_for(turned);
    return complete(reader, turned, reader.summarize(turned));
  });
}

Weight read_module(const Module& module, std::string_view name, const Threads& threads) {
  const auto is_needed = [&](std::string_view tensor) {
    return tensor != "weight" || !module.options.without_codes;
  };
  return naming_module(name, [&] { return read(upright(module, threads, is_needed), threads); });
}

Weight read_weight(const TensorMap& tensors, const Config& config, std::string_view module,
                   const Threads& threads, const ReadOptions& options) {
  StoredTensors stored;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor) continue;
    stored[name] = {Tensor::outline(tensor.dtype(), tensor.shape()), tensor.data(),
                    std::make_shared<const Tensor>(tensor)};
  }
  return read_module({std::move(stored), config.settings(module), options}, module, threads);
}

}  // namespace bitkiln
