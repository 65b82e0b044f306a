#include "formats/fuzz_target.hpp"

#include <algorithm>
#include <optional>

#include "core/error.hpp"
#include "core/lowering.hpp"
#include "core/reference.hpp"
#include "core/weight_archive.hpp"
#include "core/weight_ops.hpp"
#include "formats/json.hpp"
#include "formats/safetensors.hpp"
#include "support/vectors.hpp"

namespace bitkiln::testing {
namespace {

constexpr size_t kEditBytes = 4;
constexpr int64_t kMaxElements = 1 << 18;  // keeps each try quick

void edit(TensorMap& tensors, std::string_view instruction) {
  const auto byte = [&](size_t i) { return static_cast<uint8_t>(instruction[i]); };
  if (tensors.empty()) return;
  Tensor& tensor = std::next(tensors.begin(), byte(0) % std::ssize(tensors))->second;
  Shape shape = tensor.shape();
  const size_t axis = byte(1) % 4;
  if (axis < shape.size()) {
    shape[axis] = byte(2);
  } else {
    shape.resize(byte(2) % 4, 1);
  }
  const DType dtype =
      byte(3) <= static_cast<int>(DType::kE2M1Pair) ? DType{byte(3)} : tensor.dtype();
  if (Tensor::outline(dtype, shape).size() > kMaxElements) return;
  Tensor edited = Tensor::zeros(dtype, shape);
  std::copy_n(tensor.data(), std::min(tensor.bytes(), edited.bytes()), edited.mutable_data());
  tensor = edited;
}

Weight read_layer(std::string_view bytes) {
  const size_t tail = bytes.size() - std::min(bytes.size(), bytes.rfind(kEditsMark));
  Safetensors file = parse_safetensors(bytes.substr(0, bytes.size() - tail), nullptr, "input");
  TensorMap tensors;
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with("layer.")) tensors[name.substr(6)] = tensor.load();
  }
  for (size_t at = bytes.size() - tail + kEditsMark.size(); at + kEditBytes <= bytes.size();
       at += kEditBytes) {
    edit(tensors, bytes.substr(at, kEditBytes));
  }
  return read_weight(tensors, Config::parse(file.metadata["quantization_config"]), "layer",
                     one_thread());
}

std::span<const std::byte> span_of(const void* data, size_t size) {
  return {static_cast<const std::byte*>(data), size};
}

void use(const Weight& weight) {
  if (weight.codes.channels * std::max(weight.codes.columns(), weight.groups) > kMaxElements)
    return;
  Tensor dense = Tensor::zeros(DType::kF16, {weight.out_features, weight.in_features});
  dequantize(weight, dense.dtype(), dense.mutable_data(), one_thread());
  const Lowered lowered = lower(weight, 32, one_thread(), 1);
  validate(raise(lowered.blueprint, lowered.side_tables.data(), lowered.matrix, one_thread()));
  validate(shard(weight, 0, 0, weight.out_features, one_thread()));
  const Tensor stored = archive(weight);
  if (unarchive(span_of(stored.data(), stored.size())) != weight) fail("the archive differs");
}

}  // namespace

std::vector<std::string> seed_inputs() {
  std::vector<std::string> seeds;
  for (const std::string& name : layer_vectors()) {
    const LayerVector vector = load_layer_vector(name);
    if (!vector.expected_weight) continue;
    const Tensor stored = archive(vector.weight);
    seeds.emplace_back(stored.data<char>(), stored.size());
    seeds.push_back(vector.config);

    std::string header = text(R"({{"__metadata__":{{"quantization_config":{}}})",
                              Json::string(vector.config).dump());
    std::string data;
    for (const auto& [member, tensor] : vector.tensors) {
      header += text(R"(,"layer.{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", member,
                     safetensors_name_of(tensor.dtype()), describe(tensor.shape()), data.size(),
                     data.size() + tensor.bytes());
      data.append(tensor.data<char>(), tensor.bytes());
    }
    const uint64_t length = header.size() + 1;
    seeds.push_back(text("{}{}}}{}{}", std::string_view(reinterpret_cast<const char*>(&length), 8),
                         header, data, kEditsMark));
  }
  return seeds;
}

bool try_input(std::string_view bytes) {
  std::optional<Weight> weight;
  try {
    if (bytes.starts_with("bitkilnW")) {
      weight = unarchive(span_of(bytes.data(), bytes.size()));
    } else if (bytes.starts_with("{\"")) {
      Config::parse(bytes).settings("model.layers.12.mlp.down_proj");
    } else {
      weight = read_layer(bytes);
    }
  } catch (const FormatError&) {
    return false;
  }
  if (weight) use(*weight);
  return true;
}

}  // namespace bitkiln::testing
