#include "formats/tensor_names.hpp"

#include <charconv>

#include "formats/config/pattern.hpp"
#include "formats/config/rules.hpp"
#include "formats/readers/module.hpp"

namespace bitkiln {
namespace {

bool is_in_a_speculative_layer(std::string_view name, const ModelFacts& model) {
  static const Pattern named(R"((.*\.)?(mtp|mtp_\w+|nextn)\.)");
  if (named.matches(name)) return true;
  constexpr std::string_view kLayers = "layers.";
  const size_t at = name.find(kLayers);
  if (at == std::string_view::npos || model.layers == 0) return false;
  const std::string_view rest = name.substr(at + kLayers.size());
  int64_t index = -1;
  std::from_chars(rest.begin(), rest.end(), index);
  return index >= model.layers && index < model.layers + model.speculative_layers;
}

}  // namespace

std::pair<std::string_view, std::string_view> split_last(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {{}, name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

bool is_activation_scale(std::string_view member) {
  return is_one_of(
      member,
      {"input_scale", "input_scale_2", "input_zero_point", "input_global_scale", "input_scale_ub",
       "activation_scale", "output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale",
       "kv_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"});
}

bool describes_a_gguf_tensor(std::string_view member) {
  return is_one_of(member, {"ggml_type", "ggml_rows", "ggml_columns"});
}

bool may_stay_unused(std::string_view name, const ModelFacts& model) {
  static const Pattern harmless(
      R"(.*(_activation_scale|_input_scale|(input|output|_bmm)_quantizer\._amax)$)"
      // Tables and masks that a model works out for itself.
      R"(|(.*\.)?(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask)$)"
      R"(|.*\.h\.\d+\.attn\.(attention\.)?bias$)"
      // A count that only the training of a batch norm reads.
      R"(|.*\.num_batches_tracked$)"
      // The heads of BERT's pretraining, which its checkpoints keep.
      R"(|(.*\.)?(pooler|seq_relationship|sop_classifier)\.)");
  return is_activation_scale(split_last(name).second) || harmless.matches(name) ||
         is_in_a_speculative_layer(name, model);
}

bool belongs_to_a_quantization(std::string_view name, const Tensor& outline) {
  static const Pattern table(
      R"((qweight|qzeros|scales|biases|g_idx|scaled_zeros|trellis|suh|svh|W_q|SCB|absmax|quant_map)"
      R"(|pre_quant_scale|weight_(packed|shape|zero_point|g_idx|global_scale)|\w*weight_scale\w*)"
      R"(|\w*scale_inv|\w+_proj_(scale|scales|blocks))$)");
  const std::string_view member = split_last(name).second;
  const bool is_matrix = outline.shape().size() >= 2;
  const bool is_named_as_weight = member.ends_with("weight") || member.ends_with("_proj");
  const bool has_integers = has_type(outline, kFloat4Types) || has_type(outline, kWord32Types);
  return (is_matrix && (has_type(outline, kFloat8Types) || (has_integers && is_named_as_weight))) ||
         table.matches(member);
}

}  // namespace bitkiln
