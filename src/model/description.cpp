#include "model/description.hpp"

#include <span>
#include <type_traits>

#include "model/field.hpp"

namespace bitkiln::model {
namespace {

class ModelReader {
 public:
  ModelReader(const Field& model, const FindLayout& find_layer_type)
      : find_layer_type_(find_layer_type), dtype_(model["embedding"].dtype()) {
    if (!is_float(dtype_)) model["embedding"].refuse(text("is {}", name_of(dtype_)));
    model_.dtype = dtype_;
    read_embedding(model["embedding"]);
    model_.embedding_scale = model["embedding_scale"].as<float>();
    for (const Field& block : model["blocks"].items()) model_.blocks.push_back(read_block(block));
    model_.norm = required_norm(model["norm"], width_);
    model_.head = read_matrix(model["head"], width_, kAny);
    model_.logit_scale = model["logit_scale"].as<float>();
    model_.logit_cap = model["logit_cap"].as<float>();
  }

  Model take() { return std::move(model_); }

 private:
  static ops::RmsNorm optional_norm(const Field& norm, int64_t width) {
    return norm ? required_norm(norm, width) : ops::RmsNorm{};
  }

  static ops::RmsNorm required_norm(const Field& norm, int64_t width) {
    if (!norm || !norm["weight"]) norm.refuse("needs a weight");
    return {norm["weight"].reals({width}), norm["epsilon"].as<float>(), norm["offset"].as<float>()};
  }

  ops::Matrix read_matrix(const Field& field, int64_t inputs, int64_t outputs,
                          int64_t experts = 0) const {
    ops::Matrix matrix;
    const Field weight = field["weight"];
    if (field["layer_type"]) {
      const PackedType type = find_layer_type_(field["layer_type"].as<int64_t>());
      const int64_t stride = experts > 0 ? round_up(type.bytes, 256) : 0;
      const Shape shape = experts > 0 ? Shape{experts, stride} : Shape{type.bytes};
      matrix = {type.backend, weight.array<std::byte>(DType::kU8, shape),
                type.inputs,  type.outputs,
                {},           experts,
                stride};
    } else {
      if (experts > 0) field.refuse("is a stack of dense experts; they must be packed");
      matrix.weights = weight.array<std::byte>(dtype_, {kAny, kAny});
      matrix.outputs = weight.shape()[0];
      matrix.inputs = weight.shape()[1];
    }
    if ((inputs != kAny && matrix.inputs != inputs) ||
        (outputs != kAny && matrix.outputs != outputs)) {
      field.refuse(text("is [{}, {}], but must be [{}, {}]", matrix.outputs, matrix.inputs, outputs,
                        inputs));
    }
    matrix.bias =
        field["bias"].reals(experts > 0 ? Shape{experts, matrix.outputs} : Shape{matrix.outputs});
    return matrix;
  }

  ops::ExpertStacks read_stacks(const Field& field, int64_t inputs, int64_t outputs,
                                int64_t experts) const {
    if (!field.has("stacks")) {
      const ops::Matrix stack = read_matrix(field, inputs, outputs, experts);
      return {{stack}, nullptr, experts, stack.inputs, stack.outputs};
    }
    ops::ExpertStacks mixed{{}, nullptr, 0, inputs, outputs};
    for (const Field& item : field["stacks"].items()) {
      const Shape shape = item["weight"].shape();
      if (shape.size() != 2 || shape[0] < 1) item.refuse("must be a stack of experts");
      const ops::Matrix& stack =
          mixed.stacks.emplace_back(read_matrix(item, mixed.inputs, mixed.outputs, shape[0]));
      mixed.experts += stack.experts;
      mixed.inputs = stack.inputs;
      mixed.outputs = stack.outputs;
    }
    if (mixed.experts != experts)
      field.refuse(text("has {} experts, but the router has {}", mixed.experts, experts));
    mixed.places = field["places"].array<int64_t>(
        DType::kI64, {std::ssize(mixed.stacks), mixed.places_stride()});
    return mixed;
  }

  template <class Layer>
  Layer read_layer(const Field& field, int64_t inputs, int64_t outputs, int64_t experts) const {
    if constexpr (std::is_same_v<Layer, ops::ExpertStacks>) {
      return read_stacks(field, inputs, outputs, experts);
    } else {
      return read_matrix(field, inputs, outputs);
    }
  }

  void read_embedding(const Field& field) {
    if (field.has("matrix")) {
      const ops::Matrix matrix = read_matrix(field["matrix"], kAny, kAny);
      if (matrix.backend == nullptr) field["matrix"].refuse("must be packed");
      model_.packed_embedding = matrix;
      model_.vocabulary = matrix.outputs;
      model_.width = width_ = matrix.inputs;
      return;
    }
    model_.embedding = field.array(dtype_, {kAny, kAny});
    model_.vocabulary = field.shape()[0];
    model_.width = width_ = field.shape()[1];
  }

  template <class Layer = ops::Matrix>
  std::vector<Layer> read_projections(const Field& field, std::span<const int64_t> parts,
                                      int64_t experts = 0) const {
    std::vector<Layer> layers;
    size_t part = 0;
    for (const Field& item : field.items()) {
      int64_t left = layers.emplace_back(read_layer<Layer>(item, width_, kAny, experts)).outputs;
      while (left > 0 && part < parts.size()) left -= parts[part++];
      if (left != 0) part = parts.size() + 1;
    }
    if (part != parts.size()) {
      field.refuse(text("must have outputs that are whole parts of {}",
                        describe(Shape(parts.begin(), parts.end()))));
    }
    return layers;
  }

  static int64_t read_multiple(const Field& field, int64_t factor) {
    const int64_t number = field.at_least(1);
    if (number % factor != 0) field.refuse(text("is {}, not a multiple of {}", number, factor));
    return number;
  }

  Attention read_attention(const Field& field) const {
    Attention attention;
    ops::AttentionSettings& settings = attention.settings;
    settings.key_heads = field["key_heads"].at_least(1);
    settings.heads = read_multiple(field["heads"], settings.key_heads);
    settings.head_dim = field["head_dim"].at_least(1);
    settings.scale = field["scale"].as<float>();
    settings.window = field["window"].at_least(0);
    settings.soft_cap = field["soft_cap"].as<float>();
    settings.sinks = field["sinks"].reals({settings.heads});
    settings.query_norm = optional_norm(field["query_norm"], settings.head_dim);
    settings.key_norm = optional_norm(field["key_norm"], settings.head_dim);
    settings.gated = field["gated"].as<bool>();
    if (field["rotary"]) attention.rotary = field["rotary"].at_least(0);
    attention.inputs = read_projections(field["inputs"], part_widths(settings));
    attention.output = read_matrix(field["output"], settings.heads * settings.head_dim, width_);
    return attention;
  }

  DeltaRule read_delta_rule(const Field& field) const {
    DeltaRule rule;
    ops::DeltaRuleSettings& settings = rule.settings;
    settings.key_heads = field["key_heads"].at_least(1);
    settings.value_heads = read_multiple(field["value_heads"], settings.key_heads);
    settings.key_dim = field["key_dim"].at_least(1);
    settings.value_dim = field["value_dim"].at_least(1);
    const std::array<int64_t, 4> parts = part_widths(settings);
    settings.convolution = field["convolution"].reals({parts[0], 1, kAny});
    settings.taps = field["convolution"].shape()[2];
    settings.a_log = field["a_log"].reals({settings.value_heads});
    settings.dt_bias = field["dt_bias"].reals({settings.value_heads});
    settings.norm = required_norm(field["norm"], settings.value_dim);
    rule.inputs = read_projections(field["inputs"], parts);
    rule.output = read_matrix(field["output"], parts[1], width_);
    return rule;
  }

  static Activation read_activation(const Field& field) {
    const auto name = field.as<std::string>();
    if (name == "silu") return Activation::kSilu;
    if (name == "gelu") return Activation::kGelu;
    if (name == "gelu_tanh") return Activation::kGeluTanh;
    if (name == "relu") return Activation::kRelu;
    if (name == "clamped_swiglu") return Activation::kClampedSwiglu;
    field.refuse(text("is '{}', which the decoder does not have", name));
  }

  template <class Layer = ops::Matrix>
  GatedMlp<Layer> read_mlp(const Field& field, int64_t experts = 0) const {
    GatedMlp<Layer> mlp;
    mlp.output = read_layer<Layer>(field["output"], kAny, width_, experts);
    mlp.inputs = read_projections<Layer>(field["inputs"],
                                         std::array{mlp.output.inputs, mlp.output.inputs}, experts);
    mlp.activation = {read_activation(field["activation"]), field["alpha"].as<float>(),
                      field["limit"].as<float>()};
    mlp.alternates = field["alternates"].as<bool>();
    if (mlp.alternates && mlp.inputs.size() > 1) field.refuse("alternates, but has two inputs");
    return mlp;
  }

  Mixture read_mixture(const Field& field) const {
    Mixture mixture;
    mixture.router = read_matrix(field["router"], width_, kAny);
    mixture.top_k = field["top_k"].at_least(1);
    if (mixture.top_k > mixture.router.outputs)
      field["top_k"].refuse(text("is {}, of {} experts", mixture.top_k, mixture.router.outputs));
    mixture.renormalizes = field["renormalizes"].as<bool>();
    mixture.experts = read_mlp<ops::ExpertStacks>(field["experts"], mixture.router.outputs);
    if (field["shared"]) mixture.shared = read_mlp(field["shared"]);
    if (field["shared"] && field["shared_gate"])
      mixture.shared_gate = read_matrix(field["shared_gate"], width_, 1);
    return mixture;
  }

  template <class... Bodies>
  void read_ends(const Field& field, Branch<Bodies...>& branch) const {
    branch.before = required_norm(field["before"], width_);
    branch.after = optional_norm(field["after"], width_);
    branch.scale = field["scale"].as<float>();
  }

  Block read_block(const Field& field) const {
    Block block;
    read_ends(field["mixer"], block.mixer);
    read_ends(field["mlp"], block.mlp);
    if (const Field body = field["mixer"]["body"]; body["type"].as<std::string>() == "Attention") {
      block.mixer.body = read_attention(body);
    } else {
      block.mixer.body = read_delta_rule(body);
    }
    if (const Field body = field["mlp"]["body"]; body["type"].as<std::string>() == "Mlp") {
      block.mlp.body = read_mlp(body);
    } else {
      block.mlp.body = read_mixture(body);
    }
    return block;
  }

  const FindLayout& find_layer_type_;
  DType dtype_;
  int64_t width_ = 0;
  Model model_;
};

}  // namespace

Model read_model(std::string_view json, const FindLayout& find_layer_type) {
  const auto document = nlohmann::json::parse(json);
  return ModelReader(Field(document, "model"), find_layer_type).take();
}

}  // namespace bitkiln::model
