#include <algorithm>
#include <cstring>
#include <set>
#include <system_error>
#include <vector>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "formats/config/pattern.hpp"
#include "formats/containers/mapped_file.hpp"
#include "formats/containers/safetensors.hpp"
#include "formats/json.hpp"

// Which files of a directory hold the model.
namespace bitkiln {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string, std::less<>>;

constexpr size_t kMaxShards = 20'000;

Names list_files(const fs::path& directory) {
  Names names;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end;
       entry.increment(error)) {
    // Hidden files include the "._model.safetensors" that macOS leaves on foreign disks.
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') && is_listed(entry->path())) names.insert(name);
  }
  if (error) fail<FormatError>("cannot list {}: {}", directory.native(), error.message());
  return names;
}

Names ending_in(const Names& names, std::string_view suffix) {
  Names result;
  for (const std::string& name : names) {
    if (name.ends_with(suffix) && !name.starts_with("adapter_model")) result.insert(name);
  }
  return result;
}

// Takes from `allowance` one for each `mark` in the text. Counting without parsing, and letting go
// of the pages on the way, keeps the cost of a refusal low.
void count_tensors(const MappedFile& file, std::string_view json, std::string_view mark,
                   int64_t& allowance, const fs::path& source) {
  constexpr size_t kPiece = 16 << 20;
  for (size_t first = 0; first < json.size(); first += kPiece) {
    const std::string_view piece = json.substr(first, kPiece + mark.size() - 1);
    for (size_t at = 0; (at = piece.find(mark, at)) != std::string::npos; ++at) --allowance;
    if (allowance < 0) {
      fail<FormatError>("{} has more tensors than the limit of {}", source.native(), kMaxTensors);
    }
    file.release_pages();
  }
}

void check_limits(const std::vector<MappedFile>& files, const Names& names,
                  const fs::path& directory) {
  std::vector<std::string_view> headers;
  int64_t bytes = 0;
  for (const std::string& name : names) {
    headers.push_back(safetensors_header(files[headers.size()].bytes, (directory / name).native()));
    bytes += std::ssize(headers.back());
  }
  if (bytes > kMaxAllHeaderBytes) {
    fail<FormatError>("the headers in {} have {} bytes, above the limit of {}", directory.native(),
                      bytes, kMaxAllHeaderBytes);
  }
  int64_t allowance = kMaxTensors;
  for (size_t i = 0; i < headers.size(); ++i) {
    count_tensors(files[i], headers[i], "_offsets\"", allowance, directory);
  }
}

bool are_equal(const StoredTensor& left, const StoredTensor& right) {
  return left.outline == right.outline &&
         std::memcmp(left.data, right.data, left.outline.bytes()) == 0;
}

StoredTensors open_shards(const fs::path& directory, const Names& names) {
  std::vector<MappedFile> files;
  for (const std::string& name : names) files.push_back(map_file(directory / name));
  check_limits(files, names, directory);
  std::vector<fs::path> paths;
  for (const std::string& name : names) paths.push_back(directory / name);
  std::vector<StoredTensors> shards(files.size());
  own_threads().for_each(std::ssize(files), [&](int64_t i) {
    shards[i] = parse_safetensors(files[i].bytes, files[i].owner, paths[i].native()).tensors;
    files[i].release_pages();
  });
  StoredTensors tensors;
  for (size_t i = 0; i < shards.size(); ++i) {
    StoredTensors& shard = shards[i];
    tensors.merge(shard);
    for (const auto& [repeated, tensor] : shard) {
      if (are_equal(tensor, tensors.at(repeated))) continue;
      fail<FormatError>(
          "{} and another file beside it hold different tensors named {}; keep one model to a "
          "directory",
          paths[i].native(), repeated);
    }
  }
  return tensors;
}

void check_shard_name(const Json& entry, const fs::path& index) {
  const fs::path name = entry.scalar;
  if (!entry.is(Json::Kind::kString) || name.empty() || name.is_absolute() ||
      entry.scalar.find('\0') != std::string::npos ||
      std::ranges::any_of(name, [](const fs::path& part) { return part == ".."; })) {
    fail<FormatError>("{} puts {} in {}, which is not a file inside the checkpoint", index.native(),
                      abridged(entry.key), entry.describe());
  }
  if (!is_listed(index.parent_path() / name)) {
    fail<FormatError>("{} names {}, which is missing; is the download complete?", index.native(),
                      entry.describe());
  }
}

StoredTensors open_indexed(const fs::path& index) {
  const MappedFile file = map_file(index, kMaxAllHeaderBytes);
  Names shards;
  int64_t allowance = kMaxTensors;
  count_tensors(file, file.bytes, ":", allowance, index);
  // Of the listed names less the stored ones. If they are the same, one reading of the index does.
  size_t hashes = 0;
  const std::hash<std::string> hash;
  for_each_json_member(file.bytes, index.native(), "weight_map", [&](const Json& entry) {
    hashes += hash(entry.key);
    if (shards.insert(entry.scalar).second) check_shard_name(entry, index);
    if (shards.size() > kMaxShards) {
      fail<FormatError>("{} names more files than the limit of {}", index.native(), kMaxShards);
    }
  });
  if (shards.empty()) fail<FormatError>("{} has no weight_map", index.native());
  StoredTensors tensors = open_shards(index.parent_path(), shards);
  for (const auto& [name, tensor] : tensors) hashes -= hash(name);
  if (hashes == 0) return tensors;
  for_each_json_member(file.bytes, index.native(), "weight_map", [&](const Json& entry) {
    if (tensors.contains(entry.key)) return;
    fail<FormatError>("{} puts {} in {}, which has no such tensor", index.native(),
                      abridged(entry.key), entry.describe());
  });
  return tensors;
}

// Without an index, only the names tell that a shard is missing: "model-00002-of-00003".
void check_numbering(const fs::path& directory, const Names& shards) {
  const Pattern numbered(R"(.*-\d{5}-of-\d{5}\.safetensors$)");
  constexpr size_t kTail = std::string_view("00002-of-00003.safetensors").size();
  for (const std::string& name : shards) {
    if (!numbered.matches(name)) continue;
    const size_t at = name.size() - kTail;
    const int number = std::stoi(name.substr(at, 5));
    const int count = std::stoi(name.substr(at + 9, 5));
    for (const int neighbour : {number - 1, number + 1}) {
      const std::string wanted =
          text("{}{:05}{}", name.substr(0, at), neighbour, name.substr(at + 5));
      if (neighbour >= 1 && neighbour <= count && !shards.contains(wanted)) {
        fail<FormatError>("{} is missing; is the download complete?",
                          (directory / wanted).native());
      }
    }
  }
}

[[noreturn]] void refuse_without_safetensors(const fs::path& directory, const Names& names) {
  for (const std::string_view suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    for (const std::string& name : ending_in(names, suffix)) {
      if (name == "training_args.bin") continue;
      fail<FormatError>(
          "{} has its weights only as a pickle ({}), which is never loaded because it can run "
          "code; convert it to safetensors",
          directory.native(), name);
    }
  }
  fail<FormatError>("{} has no safetensors file and no GGUF model", directory.native());
}

}  // namespace

StoredTensors open_safetensors_files(const fs::path& directory,
                                     const std::vector<std::string>& names) {
  return open_shards(directory, {names.begin(), names.end()});
}

StoredTensors open_safetensors_directory(const fs::path& directory) {
  const Names names = list_files(directory);
  if (names.contains("model.safetensors")) return open_shards(directory, {"model.safetensors"});
  if (names.contains("model.safetensors.index.json")) {
    return open_indexed(directory / "model.safetensors.index.json");
  }
  const Names indexes = ending_in(names, ".safetensors.index.json");
  if (indexes.size() == 1) return open_indexed(directory / *indexes.begin());
  const Names shards = ending_in(names, ".safetensors");
  if (shards.empty()) refuse_without_safetensors(directory, names);
  check_numbering(directory, shards);
  return open_shards(directory, shards);
}

}  // namespace bitkiln
