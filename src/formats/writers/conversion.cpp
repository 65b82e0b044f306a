#include "formats/writers/conversion.hpp"

#include "base/error.hpp"
#include "formats/containers/mapped_file.hpp"

namespace bitkiln {

void Conversion::add_outline(const std::string& name, const Tensor& outline) {
  if (!outlines.emplace(name, outline).second) {
    fail<FormatError>("{} is in the checkpoint already, and would also be made from other tensors",
                      name);
  }
}

void Conversion::copy(const std::string& name, const StoredTensor& tensor) {
  add_outline(name, tensor.outline);
  steps.push_back(
      {tensor.outline.bytes(), [name, &tensor](SafetensorsWriter& file, const Threads&) {
         tensor.check_unchanged();
         file.append(name, tensor.data, tensor.outline.bytes());
       }});
}

std::optional<Json> read_model_config(const Checkpoint& checkpoint) {
  if (const auto& [file, config] = checkpoint.gguf(); !file.empty()) {
    return parse_json_object(config, file.native());
  }
  const std::filesystem::path path = checkpoint.directory() / "config.json";
  if (!is_listed(path)) return std::nullopt;
  return parse_json_object(map_file(path, kMaxConfigBytes).bytes, path.native());
}

}  // namespace bitkiln
