#include "formats/gguf_model/gguf_model.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>
#include <span>

#include "base/error.hpp"
#include "formats/gguf_model/architecture.hpp"
#include "formats/readers/ggml_blocks.hpp"
#include "formats/tensor_names.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

using NamePair = std::pair<std::string_view, std::string_view>;
using Order = std::vector<int32_t>;  // the stored place of each entry; empty if they are in order

constexpr auto kOuterNames = std::to_array<NamePair>({
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},
});

constexpr auto kBlockNames = std::to_array<NamePair>({
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_qkv", "self_attn.qkv_proj"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"post_attention_norm", "post_attention_layernorm"},
    {"ffn_norm", "post_attention_layernorm"},
    {"post_ffw_norm", "post_feedforward_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
    {"attn_gate", "linear_attn.in_proj_z"},
    {"ssm_alpha", "linear_attn.in_proj_a"},
    {"ssm_beta", "linear_attn.in_proj_b"},
    {"ssm_conv1d", "linear_attn.conv1d"},
    {"ssm_norm", "linear_attn.norm"},
    {"ssm_out", "linear_attn.out_proj"},
});

// Parameters that belong to no module of their own.
constexpr auto kParameterNames = std::to_array<NamePair>({
    {"attn_sinks.weight", "self_attn.sinks"},
    {"ssm_a", "linear_attn.A_log"},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
});

constexpr auto kExpertNames = std::to_array<NamePair>(
    {{"ffn_gate_exps", "gate_proj"}, {"ffn_up_exps", "up_proj"}, {"ffn_down_exps", "down_proj"}});
constexpr auto kMixtralsExpertNames = std::to_array<NamePair>(
    {{"ffn_gate_exps", "w1"}, {"ffn_up_exps", "w3"}, {"ffn_down_exps", "w2"}});

std::string_view look_up(std::span<const NamePair> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &NamePair::first);
  return found == table.end() ? "" : found->second;
}

StoredTensor held(Tensor tensor) {
  const auto owner = std::make_shared<const Tensor>(std::move(tensor));
  return {Tensor::outline(owner->dtype(), owner->shape()), owner->data(), owner};
}

// A copy with the entries of one of its first two axes in order.
StoredTensor reordered(const StoredTensor& stored, size_t axis, const Order& order) {
  if (order.empty()) return stored;
  const Tensor source = stored.load();
  Tensor result = Tensor::zeros(source.dtype(), source.shape());
  const int64_t row_bytes = source.bytes() / (axis == 0 ? 1 : source.dim(0));
  const int64_t entry_bytes = row_bytes / source.dim(axis);
  std::byte* out = result.mutable_data();
  for (int64_t row = 0; row < source.bytes(); row += row_bytes) {
    for (const int32_t entry : order)
      out = std::copy_n(source.data() + row + entry * entry_bytes, entry_bytes, out);
  }
  return held(result);
}

template <class Change>
StoredTensor changed(const StoredTensor& stored, const Change& change) {
  Tensor values = stored.load().to_float().clone();
  for (float& value : std::span(values.mutable_data<float>(), values.size())) value = change(value);
  return held(values);
}

class Converter {
 public:
  explicit Converter(const Architecture& model) : model_(model) {}

  StoredTensors tensors;

  void add(std::string_view name, const GgufTensor& tensor) {
    const GgmlType& type = *tensor.type;
    if (type.dense ? !is_float(*type.dense) : find_ggml_layout(type.name) == nullptr) {
      fail<FormatError>("its type, {}, is not supported", type.name);
    }
    if (tensor.stored.outline.shape().empty()) fail<FormatError>("it has no dimensions");
    if (!name.starts_with("blk.")) {
      const auto [stem, leaf] = split_last(name);
      return add_to_module("", stem, look_up(kOuterNames, stem), leaf, tensor);
    }
    int64_t block = -1;
    const char* dot = std::from_chars(name.begin() + 4, name.end(), block).ptr;
    if (block < 0 || dot == name.end() || *dot != '.') refuse_name();
    if (block >= model_.layers + model_.speculative_layers) refuse_name();
    if (block >= model_.layers) return;
    add_to_block(text("model.layers.{}.", block), {dot + 1, name.end()}, tensor);
  }

 private:
  [[noreturn]] static void refuse_name() {
    fail<FormatError>("the architecture has no such tensor, which may change the result");
  }

  void add_to_block(const std::string& prefix, std::string_view name, const GgufTensor& tensor) {
    if (const std::string_view parameter = look_up(kParameterNames, name); !parameter.empty()) {
      return add_dense(prefix + std::string(parameter), name, tensor);
    }
    const auto [stem, leaf] = split_last(name);
    const bool is_mixtral = model_.has_mixtrals_names;
    const std::string_view role = look_up(is_mixtral ? kMixtralsExpertNames : kExpertNames, stem);
    if (role.empty()) return add_to_module(prefix, stem, module_of(stem), leaf, tensor);
    const Shape& shape = tensor.stored.outline.shape();
    if (shape.size() < 2 || shape.front() != model_.experts) {
      fail<FormatError>("its shape is {}, but expert_count is {}", describe(shape), model_.experts);
    }
    if (std::ssize(tensors) + 2 * model_.experts > kMaxTensors) {
      fail<FormatError>("its experts pass the limit of {} tensors", kMaxTensors);
    }
    GgufTensor expert = tensor;
    expert.stored.outline =
        Tensor::outline(tensor.stored.outline.dtype(), {shape.begin() + 1, shape.end()});
    for (int64_t index = 0; index < model_.experts; ++index) {
      const std::string module =
          text("{}.experts.{}.{}", is_mixtral ? "block_sparse_moe" : "mlp", index, role);
      add_to_module(prefix, stem, module, leaf, expert);
      expert.stored.data += expert.stored.outline.bytes();
    }
  }

  std::string_view module_of(std::string_view stem) const {
    if (stem == "ffn_gate_inp") return model_.router;
    if (stem == "ffn_norm" && model_.has_norms_after) return "pre_feedforward_layernorm";
    if (stem == "ffn_up" && model_.joins_gate_and_up) return "mlp.gate_up_proj";
    if (stem == "attn_qkv" && model_.value_heads > 0) return "linear_attn.in_proj_qkv";
    return look_up(kBlockNames, stem);
  }

  void add_to_module(const std::string& prefix, std::string_view stem, std::string_view module,
                     std::string_view leaf, const GgufTensor& tensor) {
    if (module.empty() || (leaf != "weight" && leaf != "bias")) refuse_name();
    const std::string start = text("{}{}.", prefix, module);
    if (tensor.type->dense) return add_dense(start + std::string(leaf), stem, tensor);
    const Tensor& outline = tensor.stored.outline;
    if (leaf != "weight" || outline.shape().size() != 2) refuse_quantized(tensor);
    insert(start + "ggml_blocks", tensor.stored);
    insert(start + "ggml_type", held(Tensor::of(DType::kI32, std::vector{tensor.type->id})));
    if (const Order rows = order_of_rows(stem, outline.dim(0)); !rows.empty()) {
      insert(start + "ggml_rows", held(Tensor::of(DType::kI32, rows)));
    }
    const int64_t columns = outline.dim(1) / tensor.type->block_bytes * tensor.type->block_columns;
    if (const Order order = order_of_columns(stem, columns); !order.empty()) {
      Order inputs(order.size());
      for (int32_t input = 0; input < std::ssize(order); ++input) inputs[order[input]] = input;
      insert(start + "ggml_columns", held(Tensor::of(DType::kI32, inputs)));
    }
  }

  [[noreturn]] static void refuse_quantized(const GgufTensor& tensor) {
    fail<FormatError>("it is {}, but only the matrix of a layer can be quantized",
                      tensor.type->name);
  }

  void add_dense(const std::string& name, std::string_view stem, const GgufTensor& tensor) {
    if (!tensor.type->dense) refuse_quantized(tensor);
    const Shape& shape = tensor.stored.outline.shape();
    StoredTensor stored = reordered(tensor.stored, 0, order_of_rows(stem, shape[0]));
    if (shape.size() == 2) stored = reordered(stored, 1, order_of_columns(stem, shape[1]));
    if (model_.adds_one_to_norms && stem.ends_with("_norm") && stem != "ssm_norm") {
      stored = changed(stored, [](float value) { return value - 1; });
    }
    if (stem == "ssm_a") stored = changed(stored, [](float value) { return std::log(-value); });
    // The converter drops axes of one entry.
    const DType dtype = stored.outline.dtype();
    if (stem == "ssm_conv1d" && shape.size() == 2) {
      stored.outline = Tensor::outline(dtype, {shape[0], 1, shape[1]});
    } else if (stem == "ffn_gate_inp_shexp" && shape.size() == 1) {
      stored.outline = Tensor::outline(dtype, {1, shape[0]});
    }
    insert(name, std::move(stored));
  }

  Order order_of_rows(std::string_view stem, int64_t rows) const {
    if (model_.interleaves_rotary_halves && (stem == "attn_q" || stem == "attn_k")) {
      const auto head = static_cast<int32_t>(model_.head_size);
      if (rows % head != 0) fail<FormatError>("its {} rows are no heads of {}", rows, head);
      Order order(rows);
      for (int32_t row = 0; row < rows; ++row) {
        order[row] = row / head * head + row % (head / 2) * 2 + row % head / (head / 2);
      }
      return order;
    }
    if (stem == "attn_qkv" || stem == "ssm_conv1d") return order_of_values(model_.key_rows, rows);
    const bool has_values = stem == "attn_gate" || stem == "ssm_alpha" || stem == "ssm_beta" ||
                            stem == "ssm_a" || stem == "ssm_dt.bias";
    return has_values ? order_of_values(0, rows) : Order{};
  }

  Order order_of_columns(std::string_view stem, int64_t columns) const {
    return stem == "ssm_out" ? order_of_values(0, columns) : Order{};
  }

  // The entries from `first` on belong to the delta rule's value heads.
  Order order_of_values(int64_t first, int64_t count) const {
    if (model_.value_heads == model_.key_heads) return {};
    if (count <= first || (count - first) % model_.value_heads != 0) {
      fail<FormatError>("its {} entries do not fit {} value heads", count, model_.value_heads);
    }
    const int64_t size = (count - first) / model_.value_heads;
    const int64_t per_key = model_.value_heads / model_.key_heads;
    Order order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t i = 0; i < count - first; ++i) {
      const int64_t head = i / size;
      const int64_t stored_head = head % per_key * model_.key_heads + head / per_key;
      order[first + i] = static_cast<int32_t>(first + stored_head * size + i % size);
    }
    return order;
  }

  void insert(const std::string& name, StoredTensor tensor) {
    if (!tensors.emplace(name, std::move(tensor)).second) {
      fail<FormatError>("another tensor is the model's {} too", name);
    }
  }

  const Architecture& model_;
};

}  // namespace

GgufModel gguf_model_of(const Gguf& file, std::string_view source) {
  std::string place(source);
  try {
    const Architecture model = architecture_of(file);
    Converter converter(model);
    for (const auto& [name, tensor] : file.tensors) {
      place = text("{}: {}", source, name);
      if (!model.tensors_in_config.contains(name)) converter.add(name, tensor);
    }
    return {model.config, std::move(converter.tensors)};
  } catch (const FormatError& error) {
    fail<FormatError>("{}: {}", place, error.what());
  }
}

}  // namespace bitkiln
