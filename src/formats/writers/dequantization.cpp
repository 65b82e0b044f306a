#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"
#include "formats/writers/conversion.hpp"
#include "weight/float_rows.hpp"
#include "weight/reference.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kPieceBytes = int64_t{64} << 20;
constexpr int64_t kPieceGrain = 128;  // EXL3 mixes that many outputs

// What config.json tells of the dense model.
class DenseModel {
 public:
  explicit DenseModel(const std::optional<Json>& config) {
    if (!config) return;
    for (const Json* part :
         {config->find("vision_config"), config->find("text_config"), &*config}) {
      if (part != nullptr) read(*part);
    }
  }

  DType dtype() const { return dtype_; }

  // EXL2 and EXL3 do not record a layer's size before padding, but it is one of the model's.
  int64_t size_before_padding(std::string_view module, int64_t stored, int64_t multiple) const {
    // Layers that belong to no model have no other size than the stored one.
    if (sizes_.empty() || stored % multiple != 0) return stored;
    const Shape fitting(sizes_.upper_bound(stored - multiple), sizes_.upper_bound(stored));
    if (fitting.size() != 1) {
      fail<FormatError>(
          "cannot tell the true shape of {}: one of its sides is padded to {}, and {}", module,
          stored,
          fitting.empty()
              ? "no size in config.json fits that"
              : text("any of the sizes {} in config.json fits that", describe(fitting)));
    }
    return fitting.front();
  }

 private:
  void read(const Json& config) {
    for (const char* key : {"torch_dtype", "dtype"}) {
      const Json* name = config.find(key);
      const std::optional<DType> dtype = name == nullptr ? std::nullopt : dtype_named(name->scalar);
      if (dtype && is_float(*dtype)) dtype_ = *dtype;
    }
    const auto size = [&](const char* key) {
      const Json* value = config.find(key);
      return std::clamp<int64_t>(value == nullptr ? 0 : value->integer().value_or(0), 0,
                                 kMaxFeatures);
    };
    const int64_t heads = size("num_attention_heads");
    const int64_t head = size("head_dim") != 0 ? size("head_dim")
                                               : size("hidden_size") / std::max<int64_t>(heads, 1);
    sizes_.insert({size("hidden_size"), size("intermediate_size"), size("moe_intermediate_size"),
                   size("shared_expert_intermediate_size"), size("vocab_size"), heads * head,
                   size("num_key_value_heads") * head});
    sizes_.erase(0);
  }

  DType dtype_ = DType::kF16;
  std::set<int64_t> sizes_;
};

ReadOptions true_sizes(const std::string& module, const ModuleSummary& summary,
                       const DenseModel& model, const LayerShapes& shapes) {
  if (summary.format != "exl2" && summary.format != "exl3") {
    return {summary.in_features, summary.out_features};
  }
  if (const auto known = shapes.find(module); known != shapes.end()) {
    return {known->second.at(1), known->second.at(0)};
  }
  if (summary.format == "exl2") {
    return {summary.in_features, model.size_before_padding(module, summary.out_features, 32)};
  }
  return {model.size_before_padding(module, summary.in_features, 128),
          model.size_before_padding(module, summary.out_features, 128)};
}

// `first_row` is the row of the layer at which `weight` starts.
Tensor dense_weight(const std::string& name, const Weight& weight, int64_t first_row, DType dtype,
                    const Threads& threads) {
  Tensor dense = Tensor::zeros(dtype, {weight.out_features, weight.in_features});
  dequantize(weight, dtype, dense.mutable_data(), threads);
  const int64_t width = weight.in_features;
  threads.for_ranges(weight.out_features, rows_per_task(width), [&](int64_t begin, int64_t end) {
    std::vector<float> row(width);
    for (int64_t channel = begin; channel < end; ++channel) {
      load_floats(dense, channel * width, row);
      const auto wrong = std::ranges::find_if(row, [](float v) { return !std::isfinite(v); });
      if (wrong == row.end()) continue;
      const bool may_overflow = dtype == DType::kF16 && std::isinf(*wrong);
      fail<FormatError>("{}: entry [{}, {}] would be {} in {}{}", name, first_row + channel,
                        wrong - row.begin(), *wrong, name_of(dtype),
                        may_overflow ? "; bfloat16 and float32 have a wider range" : "");
    }
  });
  return dense;
}

void append_in_pieces(SafetensorsWriter& file, const std::string& name, const Weight& weight,
                      DType dtype, const Threads& threads) {
  const int64_t rows =
      round_up(ceil_div(kPieceBytes, weight.in_features * size_of(dtype)), kPieceGrain);
  for (int64_t start = 0; start < weight.out_features; start += rows) {
    const Weight piece =
        shard(weight, 0, start, std::min(start + rows, weight.out_features), threads);
    file.append(name, dense_weight(name, piece, start, dtype, threads));
  }
}

// Stacked experts become one parameter again, in the order of axes that the model has.
void add_module(Conversion& plan, const Checkpoint& source, const std::string& module,
                const DenseModel& model, const LayerShapes& shapes, DType dtype) {
  const Checkpoint::Place& place = source.place_of(module);
  const ModuleSummary summary = source.summarize(module);
  const ReadOptions sizes = true_sizes(module, summary, model, shapes);
  const std::string& prefix = place.prefix;
  const std::string name = place.dense_name();
  const bool is_transposed = place.is_transposed || source.model().is_conv1d(module);
  if (place.expert == 0) {
    Shape shape{sizes.out_features, sizes.in_features};
    Shape bias_shape{sizes.out_features};
    if (is_transposed) std::ranges::reverse(shape);
    if (place.experts != 0) {
      shape.insert(shape.begin(), place.experts);
      bias_shape.insert(bias_shape.begin(), place.experts);
    }
    plan.add_outline(name, Tensor::outline(dtype, shape));
    if (summary.has_bias) {
      const DType bias_type = source.tensors().at(prefix + "bias").outline.dtype();
      plan.add_outline(prefix + "bias", Tensor::outline(bias_type, bias_shape));
    }
  }
  const auto run = [=, &source](SafetensorsWriter& file, const Threads& threads) {
    const Weight weight = source.read(module, threads, sizes);
    if (is_transposed) {
      file.append(name, transposed(dense_weight(name, weight, 0, dtype, threads), threads));
    } else {
      append_in_pieces(file, name, weight, dtype, threads);
    }
    if (weight.bias) file.append(prefix + "bias", weight.bias);
  };
  plan.steps.push_back({summary.bytes, run});
  ++plan.converted_modules;
}

void remove_quantization(Json& config, DType dtype) {
  config.erase("quantization_config");
  config.erase("quantization");  // MLX's name for it
  for (Json& member : config.items) {
    if (member.key == "dtype" || member.key == "torch_dtype") {
      member = {Json::Kind::kString, member.key, std::string(name_of(dtype)), {}};
    }
  }
}

}  // namespace

Conversion plan_dequantization(const Checkpoint& quantized, std::optional<DType> dtype,
                               const LayerShapes& shapes) {
  quantized.check_nothing_is_left();
  if (quantized.modules().empty()) fail("the model has no quantized module");
  Conversion plan;
  plan.model_config = read_model_config(quantized);
  const DenseModel model(plan.model_config);
  const DType dense_type = dtype.value_or(model.dtype());
  if (!is_float(dense_type)) {
    fail("cannot dequantize to {}: expected float16, bfloat16 or float32", name_of(dense_type));
  }

  // Stacked experts are appended in the order of their numbers, not of their names.
  std::vector<std::string> modules = quantized.modules();
  std::ranges::stable_sort(modules, {},
                           [&](const std::string& m) { return quantized.place_of(m).expert; });
  std::set<std::string> converted;
  for (const std::string& module : modules) {
    add_module(plan, quantized, module, model, shapes, dense_type);
    for (std::string& name : quantized.tensor_names(module)) converted.insert(std::move(name));
  }
  for (const auto& [name, tensor] : quantized.tensors()) {
    if (converted.contains(name) || quantized.is_transform_tensor(name)) continue;
    plan.copy(name, tensor);
  }
  if (plan.model_config) {
    remove_quantization(*plan.model_config, dense_type);
    for (Json& member : plan.model_config->items) {
      if (member.key == "text_config") remove_quantization(member, dense_type);
    }
  }
  return plan;
}

}  // namespace bitkiln
