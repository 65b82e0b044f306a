#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor.hpp"
#include "formats/containers/mapped_file.hpp"

namespace bitkiln {

constexpr int64_t kMaxHeaderBytes = 100'000'000;     // the format's own limit
constexpr int64_t kMaxAllHeaderBytes = 500'000'000;  // of all shards together, or of their index
constexpr int64_t kMaxTensors = 3'000'000;
constexpr size_t kMaxTensorRank = 8;
constexpr size_t kMaxNameBytes = 1024;

// A tensor whose elements have not been touched, and need not be aligned.
struct StoredTensor {
  Tensor outline;
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;
  const FileMapping* file = nullptr;  // the owner, if that is a file

  // Throws if the file has been rewritten. Call it before reading `data`.
  void check_unchanged() const {
    if (file != nullptr) bitkiln::check_unchanged(*file);
  }

  // Copies nothing unless the elements are misaligned. The result keeps `owner` alive.
  Tensor load() const {
    check_unchanged();
    return Tensor::view(outline.dtype(), outline.shape(), data, owner);
  }
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

struct Safetensors {
  StoredTensors tensors;
  std::map<std::string, std::string, std::less<>> metadata;
};

// Maps the file into memory and reads its header.
Safetensors open_safetensors(const std::filesystem::path& path);

// The same for a file's bytes, which `owner` keeps alive. Messages call the file `source`.
Safetensors parse_safetensors(std::string_view bytes,
                              const std::shared_ptr<const FileMapping>& owner,
                              std::string_view source);

// Every tensor of a model's directory, in one file or in shards.
StoredTensors open_safetensors_directory(const std::filesystem::path& directory);

// Every tensor of just these files of a directory.
StoredTensors open_safetensors_files(const std::filesystem::path& directory,
                                     const std::vector<std::string>& names);

// The JSON text at the start of a file's bytes.
std::string_view safetensors_header(std::string_view bytes, std::string_view source);

// The format's name for a type: "F16".
std::string_view safetensors_name_of(DType dtype);

}  // namespace bitkiln
