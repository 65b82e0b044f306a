#include "formats/gguf_model/architecture.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.hpp"
#include "weight/float_rows.hpp"

// Transformers can make a config from a GGUF file too, but leaves out settings that change the
// result, such as the scaling of rotary embeddings.
namespace bitkiln {
namespace {

constexpr int64_t kMaxLayers = 4096;

// Makes a config from the keys, and remembers which it has used.
class Builder {
 public:
  Builder(const Gguf& file, const std::string& name) : file_(file), prefix_(name + ".") {}

  Architecture result;

  const Json* find(std::string_view key) {
    const auto found = file_.metadata.find(*used_.insert(prefix_ + std::string(key)).first);
    return found == file_.metadata.end() ? nullptr : &found->second;
  }

  // Each of these two needs the key, unless it is given a default.
  int64_t size(std::string_view key, std::optional<int64_t> otherwise = std::nullopt) {
    const Json* value = find(key);
    if (value == nullptr && otherwise) return *otherwise;
    const int64_t number = value == nullptr ? -1 : value->integer().value_or(-1);
    if (number < (otherwise == 0 ? 0 : 1) || number > int64_t{1} << 30) refuse(key, "a size");
    return number;
  }

  float real(std::string_view key, std::optional<float> otherwise = std::nullopt) {
    const Json* value = find(key);
    if (value == nullptr && otherwise) return *otherwise;
    const double number = value == nullptr ? 0 : value->real().value_or(0);
    if (number <= 0) refuse(key, "a positive number");
    return static_cast<float>(number);
  }

  // The key may be absent, or say what we assume anyway.
  void expect(std::string_view key, int64_t wanted) {
    const Json* value = find(key);
    if (value != nullptr && value->integer() != wanted) refuse(key, std::to_string(wanted));
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view expected) {
    const Json* value = find(key);
    fail<FormatError>("{}{} is {}; expected {}", prefix_, key,
                      value == nullptr ? "missing" : value->describe(), expected);
  }

  void set(const std::string& key, Json value) {
    result.config.erase(key);
    result.config.add(key, std::move(value));
  }
  void set(const std::string& key, int64_t value) { set(key, Json::number(value)); }
  void set(const std::string& key, float value) { set(key, Json::real(value)); }

  void identify(const char* model_type, const char* model_class) {
    set("model_type", Json::string(model_type));
    set("architectures", Json::array({Json::string(model_class)}));
  }

  const Gguf& file() const { return file_; }
  bool has_tensor(std::string_view name) const { return file_.tensors.contains(name); }

  // One float for each pair of a head's rotated entries.
  std::vector<float> rotary_table(const std::string& name, int64_t pairs) {
    const auto found = file_.tensors.find(name);
    if (found == file_.tensors.end()) fail<FormatError>("the tensor {} is missing", name);
    const Tensor& outline = found->second.stored.outline;
    if (!is_float(outline.dtype()) || outline.shape() != Shape{pairs}) {
      fail<FormatError>("{} is {}; expected {} floats", name, outline.describe(), pairs);
    }
    result.tensors_in_config.insert(name);
    std::vector<float> values(pairs);
    load_floats(found->second.stored.load(), 0, values);
    return values;
  }

  void refuse_unused_keys() const {
    for (const auto& [key, value] : file_.metadata) {
      if (!key.starts_with(prefix_) || used_.contains(key)) continue;
      fail<FormatError>("the setting {} ({}) is not supported, and may change the result", key,
                        value.describe());
    }
  }

 private:
  const Gguf& file_;
  std::string prefix_;
  std::set<std::string> used_;
};

Json unscaled_rope(float base) {
  Json rope = Json::object();
  rope.add("rope_theta", Json::real(base));
  rope.add("rope_type", Json::string("default"));
  return rope;
}

void set_rope_type(Json& rope, std::string type) {
  rope.erase("rope_type");
  rope.add("rope_type", Json::string(std::move(type)));
}

// The converter turns Llama 3's scaling into a divisor for each frequency.
void add_llama3_scaling(Builder& keys, Json& rope) {
  constexpr double kContext = 8192;
  constexpr double kLow = 1;
  constexpr double kHigh = 4;
  const int64_t pairs = keys.result.head_size / 2;
  const std::vector<float> divisors = keys.rotary_table("rope_freqs.weight", pairs);
  const double base = keys.real("rope.freq_base", 10000);
  const double factor = divisors.back();
  for (int64_t i = 0; i < pairs; ++i) {
    const double exponent = static_cast<double>(i) / static_cast<double>(pairs);
    const double turns = kContext / (2 * std::numbers::pi * std::pow(base, exponent));
    const double smooth = std::clamp((turns - kLow) / (kHigh - kLow), 0.0, 1.0);
    if (std::fabs(divisors[i] * ((1 - smooth) / factor + smooth) - 1) < 1e-4) continue;
    fail<FormatError>("rope_freqs.weight has {} at {}, which is not Llama 3's scaling by {}",
                      divisors[i], i, factor);
  }
  set_rope_type(rope, "llama3");
  rope.add("factor", Json::real(divisors.back()));
  rope.add("low_freq_factor", Json::real(kLow));
  rope.add("high_freq_factor", Json::real(kHigh));
  rope.add("original_max_position_embeddings", Json::number(static_cast<int64_t>(kContext)));
}

Json rope_of(Builder& keys) {
  Json rope = unscaled_rope(keys.real("rope.freq_base", 10000));
  const Json* stated = keys.find("rope.scaling.type");
  const float factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1));
  const std::string type = stated != nullptr ? stated->scalar : factor == 1 ? "none" : "linear";
  const int64_t context =
      keys.size("rope.scaling.original_context_length", keys.size("context_length"));
  keys.find("rope.scaling.finetuned");
  if (type == "none") {
    if (keys.has_tensor("rope_freqs.weight")) add_llama3_scaling(keys, rope);
    return rope;
  }
  if (type != "linear" && type != "yarn") keys.refuse("rope.scaling.type", "none, linear or yarn");
  set_rope_type(rope, type);
  rope.add("factor", Json::real(factor));
  if (type == "yarn") {
    rope.add("original_max_position_embeddings", Json::number(context));
    rope.add("beta_fast", Json::real(keys.real("rope.scaling.yarn_beta_fast", 32)));
    rope.add("beta_slow", Json::real(keys.real("rope.scaling.yarn_beta_slow", 1)));
  }
  return rope;
}

void set_special_tokens(Builder& keys, int64_t vocabulary) {
  const auto token = [&](std::string_view name) {
    const auto found = keys.file().metadata.find(text("tokenizer.ggml.{}_token_id", name));
    const int64_t id =
        found == keys.file().metadata.end() ? -1 : found->second.integer().value_or(-1);
    return id >= 0 && id < vocabulary ? Json::number(id) : Json{};
  };
  keys.set("bos_token_id", token("bos"));
  keys.set("pad_token_id", token("padding"));
  std::vector<Json> ends{token("eos"), token("eot"), token("eom")};
  std::erase_if(ends, [](const Json& id) { return id.is(Json::Kind::kNull); });
  keys.set("eos_token_id", ends.size() > 1 ? Json::array(ends) : ends.empty() ? Json{} : ends[0]);
}

void read_common_keys(Builder& keys) {
  Architecture& model = keys.result;
  const auto embedding = keys.file().tensors.find("token_embd.weight");
  if (embedding == keys.file().tensors.end() ||
      embedding->second.stored.outline.shape().size() != 2) {
    fail<FormatError>("there is no matrix token_embd.weight");
  }
  const int64_t vocabulary = embedding->second.stored.outline.dim(0);
  keys.find(
      "vocab_size");  // some converters drop the embedding's padding, and leave this as it was
  keys.set("vocab_size", vocabulary);
  set_special_tokens(keys, vocabulary);
  keys.set("tie_word_embeddings", Json::boolean(!keys.has_tensor("output.weight")));

  model.speculative_layers = keys.size("nextn_predict_layers", 0);
  model.layers = keys.size("block_count") - model.speculative_layers;
  if (model.layers < 1 || model.layers > kMaxLayers ||
      !keys.has_tensor(text("blk.{}.attn_norm.weight", model.layers - 1))) {
    keys.refuse("block_count", text("as many blocks as the file has, and at most {}", kMaxLayers));
  }
  const int64_t heads = keys.size("attention.head_count");
  model.head_size = keys.size("attention.key_length", keys.size("embedding_length") / heads);
  if (model.head_size < 2 || model.head_size % 2 != 0)
    keys.refuse("attention.key_length", "an even size");
  keys.expect("attention.value_length", model.head_size);
  model.experts = keys.size("expert_count", 0);
  keys.set("num_hidden_layers", model.layers);
  keys.set("hidden_size", keys.size("embedding_length"));
  if (model.experts == 0 || keys.find("feed_forward_length") != nullptr) {
    keys.set("intermediate_size", keys.size("feed_forward_length"));
  }
  keys.set("max_position_embeddings", keys.size("context_length"));
  keys.set("num_attention_heads", heads);
  keys.set("num_key_value_heads", keys.size("attention.head_count_kv", heads));
  keys.set("head_dim", model.head_size);
  keys.set("rms_norm_eps", keys.real("attention.layer_norm_rms_epsilon"));
  if (model.experts == 0) {
    keys.expect("expert_used_count", 0);
  } else if (keys.size("expert_used_count") > model.experts) {
    keys.refuse("expert_used_count", "no more than expert_count");
  } else {
    keys.set("num_experts_per_tok", keys.size("expert_used_count"));
  }
}

void rotate_whole_heads(Builder& keys) {
  keys.expect("rope.dimension_count", keys.result.head_size);
  keys.set("rope_parameters", rope_of(keys));
}

// Returns the number of entries that are rotated.
int64_t rotate_part_of_heads(Builder& keys, Json& rope) {
  const int64_t head = keys.result.head_size;
  const int64_t rotated = keys.size("rope.dimension_count", head);
  const float part = static_cast<float>(rotated) / static_cast<float>(head);
  // Transformers multiplies the two again, and rounds down.
  if (rotated > head || rotated % 2 != 0 ||
      static_cast<int64_t>(Json::real(part).real().value_or(0) * static_cast<double>(head)) !=
          rotated) {
    keys.refuse("rope.dimension_count", text("a simple fraction of a head's {}", head));
  }
  rope.add("partial_rotary_factor", Json::real(part));
  return rotated;
}

void read_biases(Builder& keys) {
  keys.set("attention_bias", Json::boolean(keys.has_tensor("blk.0.attn_q.bias")));
}

void llama(Builder& keys) {
  Architecture& model = keys.result;
  model.interleaves_rotary_halves = true;
  rotate_whole_heads(keys);
  if (model.experts > 0) {
    keys.identify("mixtral", "MixtralForCausalLM");
    keys.set("num_local_experts", model.experts);
    model.has_mixtrals_names = true;
    model.router = "block_sparse_moe.gate";
    return;
  }
  keys.identify("llama", "LlamaForCausalLM");
  read_biases(keys);
  keys.set("mlp_bias", Json::boolean(keys.has_tensor("blk.0.ffn_up.bias")));
}

void granite(Builder& keys) {
  llama(keys);
  keys.expect("expert_count", 0);
  keys.identify("granite", "GraniteForCausalLM");
  const Json* rotates = keys.find("rope.scaling.finetuned");
  if (rotates != nullptr && rotates->truth() != true) keys.refuse("rope.scaling.finetuned", "true");
  const float usual = 1 / std::sqrt(static_cast<float>(keys.result.head_size));
  keys.set("attention_multiplier", keys.real("attention.scale", usual));
  keys.set("embedding_multiplier", keys.real("embedding_scale", 1));
  keys.set("residual_multiplier", keys.real("residual_scale", 1));
  keys.set("logits_scaling", keys.real("logit_scale", 1));
}

void qwen2(Builder& keys) {
  keys.identify("qwen2", "Qwen2ForCausalLM");
  rotate_whole_heads(keys);
}

void qwen3(Builder& keys) {
  keys.identify("qwen3", "Qwen3ForCausalLM");
  rotate_whole_heads(keys);
  read_biases(keys);
}

void read_qwens_experts(Builder& keys) {
  keys.set("num_experts", keys.size("expert_count"));
  keys.set("moe_intermediate_size", keys.size("expert_feed_forward_length"));
}

void qwen3_moe(Builder& keys) {
  qwen3(keys);
  keys.identify("qwen3_moe", "Qwen3MoeForCausalLM");
  read_qwens_experts(keys);
  keys.set("norm_topk_prob", Json::boolean(true));
  keys.expect("expert_shared_feed_forward_length", 0);
}

void qwen3_5(Builder& keys) {
  Architecture& model = keys.result;
  keys.identify("qwen3_5_text", "Qwen3_5ForCausalLM");
  model.adds_one_to_norms = true;
  model.key_heads = keys.size("ssm.group_count");
  model.value_heads = keys.size("ssm.time_step_rank");
  if (model.value_heads % model.key_heads != 0 ||
      keys.size("ssm.inner_size") % model.value_heads != 0) {
    keys.refuse("ssm.time_step_rank", "a multiple of ssm.group_count that divides ssm.inner_size");
  }
  model.key_rows = 2 * model.key_heads * keys.size("ssm.state_size");
  keys.set("full_attention_interval", keys.size("full_attention_interval", 4));
  keys.set("linear_conv_kernel_dim", keys.size("ssm.conv_kernel"));
  keys.set("linear_key_head_dim", keys.size("ssm.state_size"));
  keys.set("linear_num_key_heads", model.key_heads);
  keys.set("linear_num_value_heads", model.value_heads);
  keys.set("linear_value_head_dim", keys.size("ssm.inner_size") / model.value_heads);
  Json rope = rope_of(keys);
  rotate_part_of_heads(keys, rope);
  const Json* sections = keys.find("rope.dimension_sections");
  if (sections == nullptr || sections->items.size() < 3) {
    keys.refuse("rope.dimension_sections", "three sizes");
  }
  rope.add("mrope_section", Json::array({sections->items.begin(), sections->items.begin() + 3}));
  rope.add("mrope_interleaved", Json::boolean(true));
  keys.set("rope_parameters", rope);
}

void qwen3_5_moe(Builder& keys) {
  qwen3_5(keys);
  keys.identify("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM");
  read_qwens_experts(keys);
  keys.set("shared_expert_intermediate_size", keys.size("expert_shared_feed_forward_length"));
}

void phi3(Builder& keys) {
  keys.identify("phi3", "Phi3ForCausalLM");
  keys.result.joins_gate_and_up = true;
  const int64_t window = keys.size("attention.sliding_window", 0);
  keys.set("sliding_window", window == 0 ? Json{} : Json::number(window));
  const int64_t context =
      keys.size("rope.scaling.original_context_length", keys.size("context_length"));
  keys.set("original_max_position_embeddings", context);
  Json rope = unscaled_rope(keys.real("rope.freq_base", 10000));
  const int64_t pairs = rotate_part_of_heads(keys, rope) / 2;
  if (keys.has_tensor("rope_factors_long.weight")) {
    set_rope_type(rope, "longrope");
    for (const char* length : {"long", "short"}) {
      std::vector<Json> factors;
      for (const float factor : keys.rotary_table(text("rope_factors_{}.weight", length), pairs))
        factors.push_back(Json::real(factor));
      rope.add(text("{}_factor", length), Json::array(std::move(factors)));
    }
    rope.add("original_max_position_embeddings", Json::number(context));
    rope.add("attention_factor", Json::real(keys.real("rope.scaling.attn_factor", 1)));
  }
  keys.set("rope_parameters", rope);
}

// No key gives the scale of attention. Only the model of 27B has one that its heads do not imply,
// and llama.cpp knows it by its depth.
void read_gemma(Builder& keys, int64_t layers_of_27b) {
  Architecture& model = keys.result;
  model.adds_one_to_norms = model.has_norms_after = true;
  keys.set("query_pre_attn_scalar",
           model.layers == layers_of_27b
               ? keys.size("embedding_length") / keys.size("attention.head_count")
               : model.head_size);
  for (const char* cap : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    keys.set(cap, keys.find(cap) == nullptr ? Json{} : Json::real(keys.real(cap)));
  }
}

void gemma2(Builder& keys) {
  keys.identify("gemma2", "Gemma2ForCausalLM");
  read_gemma(keys, 46);
  rotate_whole_heads(keys);
  keys.set("sliding_window", keys.size("attention.sliding_window", 4096));
}

void gemma3(Builder& keys) {
  keys.identify("gemma3_text", "Gemma3ForCausalLM");
  read_gemma(keys, 62);
  keys.expect("rope.dimension_count", keys.result.head_size);
  keys.expect("attention.sliding_window_pattern", 6);
  keys.set("sliding_window", keys.size("attention.sliding_window"));
  Json rope = Json::object();
  rope.add("full_attention", rope_of(keys));
  rope.add("sliding_attention", unscaled_rope(keys.real("rope.freq_base_swa", 10000)));
  keys.set("rope_parameters", rope);
}

void gpt_oss(Builder& keys) {
  keys.identify("gpt_oss", "GptOssForCausalLM");
  keys.result.router = "mlp.router";
  keys.set("num_local_experts", keys.size("expert_count"));
  keys.set("intermediate_size", keys.size("expert_feed_forward_length"));
  keys.set("sliding_window", keys.size("attention.sliding_window"));
  keys.expect("rope.dimension_count", keys.result.head_size);
  Json rope = rope_of(keys);
  // The published models have this setting, for which GGUF has no key.
  if (rope.find("beta_fast") != nullptr) rope.add("truncate", Json::boolean(false));
  keys.set("rope_parameters", rope);
}

constexpr auto kArchitectures = std::to_array<std::pair<std::string_view, void (*)(Builder&)>>({
    {"llama", llama},
    {"granite", granite},
    {"qwen2", qwen2},
    {"qwen3", qwen3},
    {"qwen3moe", qwen3_moe},
    {"qwen35", qwen3_5},
    {"qwen35moe", qwen3_5_moe},
    {"phi3", phi3},
    {"gemma2", gemma2},
    {"gemma3", gemma3},
    {"gpt-oss", gpt_oss},
});

}  // namespace

Architecture architecture_of(const Gguf& file) {
  const auto stated = file.metadata.find("general.architecture");
  if (stated == file.metadata.end()) fail<FormatError>("general.architecture is missing");
  std::string known;
  for (const auto& [name, read_own_keys] : kArchitectures) {
    known += text("{}{}", known.empty() ? "" : ", ", name);
    if (name != stated->second.scalar) continue;
    Builder keys(file, stated->second.scalar);
    read_common_keys(keys);
    read_own_keys(keys);
    keys.refuse_unused_keys();
    return std::move(keys.result);
  }
  fail<FormatError>("the GGUF architecture {} is not supported; expected one of {}",
                    stated->second.describe(), known);
}

}  // namespace bitkiln
