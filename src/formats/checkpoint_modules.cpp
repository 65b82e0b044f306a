#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "formats/checkpoint.hpp"
#include "formats/config/pattern.hpp"
#include "formats/config/rules.hpp"
#include "formats/readers/readers.hpp"
#include "formats/tensor_names.hpp"

// Which of a checkpoint's tensors make up which quantized module.
namespace bitkiln {
namespace {

constexpr std::string_view kBlocksSuffix = "_blocks";

// A quantized parameter's tensors go by the names that those of a module's `weight` would have.
constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kMemberOfSuffix{{
    {"", "weight"},
    {"_blocks", "weight_blocks"},
    {"_scales", "weight_scales"},
    {"_scale", "weight_scale"},
    {"_weight_scale", "weight_scale"},
    {"_scale_inv", "weight_scale_inv"},
    {"_weight_scale_inv", "weight_scale_inv"},
    {"_weight_scale_2", "weight_scale_2"},
    {"_bias", "bias"},
    {"_activation_scale", "activation_scale"},
    {"_input_scale", "input_scale"},
}};

// bitsandbytes names its tables after the weight, as in "up_proj.weight.absmax".
std::pair<std::string_view, std::string_view> split_member(std::string_view name) {
  const auto [module, member] = split_last(name);
  if (!module.ends_with(".weight")) return {module, member};
  const std::string_view owner = split_last(module).first;
  return {owner, name.substr(owner.size() + 1)};
}

bool has_scale(const StoredTensors& tensors, const std::string& parameter) {
  return std::ranges::any_of(kMemberOfSuffix, [&](const auto& entry) {
    return entry.second.starts_with("weight_scale") &&
           tensors.contains(parameter + std::string(entry.first));
  });
}

// Where an MLP has no gate, AWQ divides the activation's output by scales that it stores with the
// activation. They are read as part of the layer that comes next.
std::optional<std::string> divisors_before(const StoredTensors& tensors, std::string_view module) {
  const auto [mlp, layer] = split_last(module);
  if (!is_one_of(layer, {"c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2"})) return {};
  for (const std::string_view activation : {"act", "gelu_impl", "act_fn", "activation_fn"}) {
    if (std::string name = text("{}.{}.scales", mlp, activation); tensors.contains(name)) {
      return name;
    }
  }
  return {};
}

// Whether [experts, rows, columns] has its inputs along the rows, if the model's width tells.
std::optional<bool> has_inputs_first(std::string_view role, const Shape& shape, int64_t width) {
  if (shape.size() != 3 || (shape[1] == width) == (shape[2] == width)) return std::nullopt;
  const bool leaves_the_block = role.starts_with("down") || role.starts_with("out") ||
                                role.starts_with("w2") || role == "fc2";
  return shape[leaves_the_block ? 2 : 1] == width;
}

}  // namespace

std::string Checkpoint::Place::dense_name() const {
  return prefix.ends_with('_') ? prefix.substr(0, prefix.size() - 1) : prefix + "weight";
}

void Checkpoint::find_modules() {
  for (const auto& [name, tensor] : tensors_) {
    const auto [module, member] = split_member(name);
    if (module.empty()) continue;
    const Tensor& outline = tensor.outline;
    const size_t rank = outline.shape().size();
    const bool is_float8 = has_type(outline, kFloat8Types);
    if (marks_quantized_module(member, outline)) {
      const auto weight = tensors_.find(std::string(module) + ".weight");
      if (member.starts_with("weight_scale") && weight != tensors_.end()) {
        const Tensor& beside = weight->second.outline;
        // Only in compressed-tensors does a scale beside a dense weight still mean something.
        if (config_.method() != "compressed-tensors" && has_type(beside, kFloatTypes)) continue;
        if (has_type(beside, kFloat8Types) && beside.shape().size() == 3) continue;  // see below
      }
      modules_.try_emplace(modules_.end(), std::string(module), Place{std::string(module) + "."});
    } else if (member.ends_with(kBlocksSuffix) && has_type(outline, kFloat4Types)) {
      const std::string parameter = name.substr(0, name.size() - kBlocksSuffix.size());
      const int64_t experts = rank == 4 && outline.size() != 0 ? outline.dim(0) : 0;
      add_parameter(parameter, {parameter + "_", 0, experts, experts != 0});
    } else if (is_float8 && rank == 3 && outline.size() != 0 && member == "weight") {
      const bool is_transposed = has_transposed_experts(module, outline);
      add_parameter(module, {std::string(module) + ".", 0, outline.dim(0), is_transposed});
    } else if (is_float8 && rank == 3 && outline.size() != 0 && has_scale(tensors_, name)) {
      add_parameter(name, {name + "_", 0, outline.dim(0), has_transposed_experts(name, outline)});
    } else if (is_float8 && rank == 2 && has_scale(tensors_, name)) {
      add_parameter(name, {name + "_"});
    }
  }
  for (const auto& [name, place] : modules_) module_names_.push_back(name);
  orient_conv1d_layers();
}

// A quantizer may or may not have turned a Conv1D's FP8 codes to [N, K]. The bias of a layer
// that is not square tells for all.
void Checkpoint::orient_conv1d_layers() {
  std::vector<Place*> places;
  std::set<bool> verdicts;
  for (auto& [module, place] : modules_) {
    if (!model_.is_conv1d(module)) continue;
    const auto weight = tensors_.find(place.prefix + "weight");
    const auto bias = tensors_.find(place.prefix + "bias");
    if (weight == tensors_.end() || bias == tensors_.end()) continue;
    const Tensor& codes = weight->second.outline;
    if (!has_type(codes, kFloat8Types) || codes.shape().size() != 2) continue;
    places.push_back(&place);
    if (codes.dim(0) != codes.dim(1)) verdicts.insert(bias->second.outline.size() == codes.dim(1));
  }
  if (!places.empty() && verdicts.size() != 1) {
    fail<FormatError>(
        "{} does not tell whether {}weight is [inputs, outputs] or the other way round", path_,
        places.front()->prefix);
  }
  for (Place* place : places) place->is_transposed = *verdicts.begin();
}

void Checkpoint::add_parameter(std::string_view name, Place place) {
  if (place.experts == 0) modules_.try_emplace(std::string(name), place);
  if (std::ssize(modules_) + place.experts > kMaxTensors) {
    fail<FormatError>("{} has more modules than the limit of {}", path_, kMaxTensors);
  }
  const auto [stack, projection] = split_last(name);
  for (; place.expert < place.experts; ++place.expert) {
    const std::string module = text("{}.{}.{}", stack, place.expert, projection);
    if (!modules_.try_emplace(module, place).second) {
      fail<FormatError>("{} holds {} twice: on its own, and stacked in {}", path_, module, name);
    }
  }
}

// Qwen3-VL-MoE is published in both orders. The two stacks of a block cannot both be square if it
// has a gate, and they are stored alike.
bool Checkpoint::has_transposed_experts(std::string_view stack, const Tensor& codes) const {
  const auto [block, role] = split_last(stack);
  if (const auto own = has_inputs_first(role, codes.shape(), model_.expert_inputs)) return *own;
  for (const std::string_view other : {"gate_up_proj", "down_proj"}) {
    const auto found = tensors_.find(text("{}.{}", block, other));
    if (found == tensors_.end()) continue;
    const auto told = has_inputs_first(other, found->second.outline.shape(), model_.expert_inputs);
    if (told) return *told;
  }
  return model_.is_one_of({"llama4_text", "gpt_oss", "aria_text", "ergo"});
}

bool Checkpoint::has_tensors_under(const std::string& prefix) const {
  const auto first = tensors_.lower_bound(prefix);
  return first != tensors_.end() && first->first.starts_with(prefix);
}

bool Checkpoint::is_router(std::string_view module) const {
  static const Pattern router(R"(.*(router|moe\.gate$|\.shared_expert_gate$|\.gate\.\w+$))");
  static const Pattern gate(R"(.*(mlp|ffn|feed_forward|mixer)\.gate$)");
  const auto has_sibling = [&](std::string_view name) {
    return has_tensors_under(text("{}.{}", split_last(module).first, name));
  };
  // A plain MLP may have a "gate" too.
  return router.matches(module) || (module.ends_with(".gate") && has_sibling("experts")) ||
         (gate.matches(module) && !has_sibling("down"));
}

const Checkpoint::Place& Checkpoint::place_of(std::string_view module) const {
  if (const auto found = modules_.find(module); found != modules_.end()) return found->second;
  if (const auto dense = tensors_.find(std::string(module) + ".weight"); dense != tensors_.end()) {
    fail<FormatError>("{} is not quantized in {}: its weight is {}", module, path_,
                      dense->second.outline.describe());
  }
  fail<FormatError>("{} has no quantized module named {}{}", path_, module,
                    modules_.empty() ? "" : "; its first is " + module_names_.front());
}

std::map<std::string, std::string> Checkpoint::members_of(std::string_view module) const {
  const Place& place = place_of(module);
  std::map<std::string, std::string> members;
  if (place.prefix.ends_with('_')) {
    for (const auto& [suffix, member] : kMemberOfSuffix) {
      const std::string name = place.dense_name() + std::string(suffix);
      if (tensors_.contains(name) && !members.emplace(member, name).second) {
        fail<FormatError>("{} and {} cannot both be the scale of {}",
                          members.at(std::string(member)), name, place.dense_name());
      }
    }
    return members;
  }
  for (auto entry = tensors_.lower_bound(place.prefix);
       entry != tensors_.end() && entry->first.starts_with(place.prefix); ++entry) {
    const std::string member = entry->first.substr(place.prefix.size());
    // Any other tensor may be a parameter of the module's own, which only the model can tell.
    if (is_read_by_any_reader(member)) members.emplace(member, entry->first);
  }
  if (const auto divisors = divisors_before(tensors_, module)) {
    members.emplace(kInputDivisors, *divisors);
  }
  return members;
}

std::vector<std::string> Checkpoint::tensor_names(std::string_view module) const {
  std::vector<std::string> names;
  for (auto& [member, name] : members_of(module)) names.push_back(std::move(name));
  return names;
}

Module Checkpoint::module_of(std::string_view module, const ReadOptions& options) const {
  const Place& place = place_of(module);
  Module found{{}, config_.settings(module), options};
  for (const auto& [member, name] : members_of(module)) {
    StoredTensor tensor = tensors_.at(name);
    const bool is_shared = tensor.outline.size() == 1 && member != "weight";
    if (place.experts != 0 && !is_shared) {
      const Shape& shape = tensor.outline.shape();
      if (shape.empty() || shape.front() != place.experts) {
        fail<FormatError>("{}: {} is {}; expected {} experts on its first axis", module, name,
                          tensor.outline.describe(), place.experts);
      }
      tensor.outline = Tensor::outline(tensor.outline.dtype(), {shape.begin() + 1, shape.end()});
      tensor.data += place.expert * tensor.outline.bytes();
    }
    found.tensors[member] = std::move(tensor);
  }
  found.is_transposed = place.is_transposed && found.has("weight");
  found.conventions = conventions_for(model_, module, found.has("trellis"));
  add_transform_matrices(module, found);
  return found;
}

void Checkpoint::check_is_plain_layer(std::string_view module) const {
  const std::string& prefix = place_of(module).prefix;
  if (prefix.ends_with('_')) return;
  for (auto entry = tensors_.lower_bound(prefix);
       entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
    const std::string& name = entry->first;
    if (is_read_by_any_reader(name.substr(prefix.size())) || may_stay_unused(name)) continue;
    // A router has parameters of its own, such as e_score_correction_bias.
    if (is_router(module) && !belongs_to_a_quantization(name, entry->second.outline)) continue;
    fail<FormatError>("{}: no format has a tensor like {}, which may change what the weight means",
                      module, name);
  }
}

}  // namespace bitkiln
