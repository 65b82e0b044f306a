#include <array>
#include <set>

#include "base/error.hpp"
#include "formats/checkpoint.hpp"
#include "formats/gguf_model/gguf_model.hpp"
#include "formats/readers/module.hpp"
#include "fuzz/targets.hpp"
#include "support/temporary_directory.hpp"
#include "support/vectors.hpp"
#include "weight/archive.hpp"

namespace bitkiln::testing {
namespace {

constexpr std::string_view kFileSeparator = "<file>";
constexpr std::array kFileNames{
    "model.safetensors.index.json", "config.json",         "a.safetensors", "b.safetensors",
    "quantize_config.json",         "hf_quant_config.json"};

template <class Parse>
bool parses(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const FormatError&) {
    return false;
  }
}

std::string safetensors_file(std::string_view header, size_t data_bytes) {
  const uint64_t length = header.size();
  return text("{}{}{}", std::string_view(reinterpret_cast<const char*>(&length), sizeof length),
              header, std::string(data_bytes, '\x11'));
}

std::vector<std::string> safetensors_seeds() {
  return {
      safetensors_file(R"({"__metadata__":{"format":"pt"},)"
                       R"("m.weight":{"dtype":"F8_E4M3","shape":[2,4],"data_offsets":[0,8]},)"
                       R"("m.weight_scale":{"dtype":"F32","shape":[],"data_offsets":[8,12]}})",
                       12),
      safetensors_file(R"({"e.w_blocks":{"dtype":"U8","shape":[2,1,1,16],"data_offsets":[0,32]},)"
                       R"("e.w_scales":{"dtype":"U8","shape":[2,1,1],"data_offsets":[32,34]}})",
                       34)};
}

bool accepts_safetensors(std::string_view bytes) {
  return parses([&] {
    for (const auto& [name, tensor] : parse_safetensors(bytes, nullptr, "input").tensors)
      static_cast<void>(tensor.load().clone());
  });
}

std::vector<std::string> config_seeds() {
  std::set<std::string> configs;
  for (const std::string& name : layer_vectors()) configs.insert(load_layer_vector(name).config);
  return {configs.begin(), configs.end()};
}

bool accepts_config(std::string_view bytes) {
  return parses([&] { Config::parse(bytes).settings("model.layers.12.mlp.down_proj"); });
}

std::vector<std::string> directory_seeds() {
  const std::vector<std::string> shards = safetensors_seeds();
  const std::string dense =
      safetensors_file(R"({"norm.weight":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}})", 4);
  const auto with = [&](bool experts, std::string_view config, std::string_view modelopt = "") {
    const std::string index = text(
        R"({{"weight_map":{{"{}":"a.safetensors","{}":"a.safetensors","{}":"b.safetensors"}}}})",
        experts ? "e.w_blocks" : "m.weight", experts ? "e.w_scales" : "m.weight_scale",
        "norm.weight");
    return text("{1}{0}{2}{0}{3}{0}{4}{0}{0}{5}", kFileSeparator, index, config,
                shards[experts ? 1 : 0], dense, modelopt);
  };
  return {with(true, R"({"quantization_config":{"quant_method":"mxfp4"}})"),
          with(false, R"({"text_config":{"quantization_config":{"quant_method":"fp8"}}})"),
          with(false, "{}", R"({"quantization":{"quant_algo":"FP8","exclude_modules":["lm_*"]}})")};
}

// The bytes are those of each of kFileNames in turn; an empty file is left out.
bool accepts_directory(std::string_view bytes) {
  const TemporaryDirectory directory;
  for (const char* name : kFileNames) {
    const std::string_view file = bytes.substr(0, bytes.find(kFileSeparator));
    if (!file.empty()) directory.write(name, file);
    bytes.remove_prefix(std::min(bytes.size(), file.size() + kFileSeparator.size()));
  }
  return parses([&] {
    const Checkpoint checkpoint(directory.path());
    for (const std::string& module : checkpoint.modules()) {
      checkpoint.summarize(module);
      reads_a_usable_weight([&] { return checkpoint.read(module, one_thread()); });
    }
  });
}

std::vector<std::string> gguf_seeds() {
  return {std::string(map_file(test_data("k-quants.gguf")).bytes)};
}

bool accepts_gguf(std::string_view bytes) {
  return parses([&] {
    const GgufModel model = gguf_model_of(parse_gguf(bytes, nullptr, "input"), "input");
    parse_json_object(model.config.dump(), "config");
    // One layer, to keep each try quick. The reader has a target of its own.
    constexpr std::string_view kLayer = "model.layers.0.self_attn.k_proj.";
    Module layer{{}, Config::parse(R"({"quant_method": "gguf"})").settings(""), {}};
    for (const auto& [name, tensor] : model.tensors) {
      static_cast<void>(tensor.load().clone());
      if (name.starts_with(kLayer)) layer.tensors[name.substr(kLayer.size())] = tensor;
    }
    reads_a_usable_weight([&] { return read_module(layer, kLayer, one_thread()); });
  });
}

std::vector<std::string> archive_seeds() {
  constexpr int64_t kLongest = 12'000;
  std::vector<std::string> seeds;
  for (const std::string& name : layer_vectors()) {
    const Tensor stored = archive(load_layer_vector(name).weight);
    if (stored.size() <= kLongest) seeds.emplace_back(stored.data<char>(), stored.size());
  }
  return seeds;
}

bool accepts_archive(std::string_view bytes) {
  return reads_a_usable_weight([&] { return unarchive(std::as_bytes(std::span(bytes))); });
}

}  // namespace

std::vector<FuzzTarget> file_targets() {
  return {{"safetensors", safetensors_seeds, accepts_safetensors},
          {"gguf", gguf_seeds, accepts_gguf},
          {"config", config_seeds, accepts_config},
          {"directory", directory_seeds, accepts_directory},
          {"archive", archive_seeds, accepts_archive}};
}

}  // namespace bitkiln::testing
