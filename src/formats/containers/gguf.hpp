#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/containers/ggml_types.hpp"
#include "formats/containers/safetensors.hpp"
#include "formats/json.hpp"

// GGUF, versions 2 and 3: a header with typed metadata and a list of tensors, then their bytes.
namespace bitkiln {

constexpr int64_t kMaxGgufKeys = 65'536;
constexpr int64_t kMaxGgufTensors = 65'536;  // in all parts together
constexpr int64_t kMaxGgufHeaderBytes = 100'000'000;
constexpr int64_t kMaxGgufParts = 4096;

struct GgufTensor {
  const GgmlType* type = nullptr;
  // Row-major, which reverses the file's order. The last axis of a quantized one counts bytes.
  StoredTensor stored;
};

struct Gguf {
  std::filesystem::path path;  // of the first part
  // A string or an array that is long, or an array of strings, is kept only as its description.
  std::map<std::string, Json, std::less<>> metadata;
  std::map<std::string, GgufTensor, std::less<>> tensors;
};

// One file's bytes, which `owner` keeps alive. Messages call the file `source`.
Gguf parse_gguf(std::string_view bytes, const std::shared_ptr<const FileMapping>& owner,
                std::string_view source);

// Maps a file into memory and reads its header. Any part of a split model stands for all of them.
Gguf open_gguf(const std::filesystem::path& path);

// `path` if it is a GGUF file, or the one GGUF model of a directory that has no safetensors file.
// Empty otherwise. Throws if the directory has several.
std::filesystem::path find_gguf(const std::filesystem::path& path);

}  // namespace bitkiln
