#include "jit/manifest.hpp"

#include <sys/stat.h>

#include <cstdlib>
#include <vector>

#include "base/error.hpp"

namespace bitkiln::jit {
namespace {

constexpr size_t kFixedFields = 3;
constexpr int64_t kMostBytes = int64_t{1} << 44;  // so that a cache's total cannot overflow

std::string checksum_directory(const fs::path& directory, int64_t& bytes) {
  std::string listing;
  for (const fs::path& path : children(directory)) {
    struct stat status {};
    std::optional<std::string> checksum;
    if (::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode)) {
      checksum = "directory " + checksum_directory(path, bytes);
    } else if (S_ISREG(status.st_mode)) {
      checksum = digest_file(path);
      bytes += status.st_size;
    }
    if (!checksum) fail("{} is not a plain, readable file or directory", path.string());
    listing += digest_fields({path.filename().native(), *checksum});
  }
  return digest(listing);
}

}  // namespace

Manifest Manifest::of(const fs::path& directory) {
  Manifest manifest;
  manifest.checksum = checksum_directory(directory, manifest.bytes);
  return manifest;
}

std::string Manifest::encode() const {
  std::string encoded;
  const auto add = [&](const std::string& field) {
    encoded.append(field, 0, field.find('\0')).push_back('\0');
  };
  add(label);
  add(std::to_string(bytes));
  add(checksum);
  for (const auto& [name, value] : notes) {
    add(name);
    add(value);
  }
  return encoded;
}

std::optional<Manifest> Manifest::decode(std::string_view encoded) {
  std::vector<std::string> fields;
  for (size_t end = encoded.find('\0'); end != std::string::npos; end = encoded.find('\0')) {
    fields.emplace_back(encoded.substr(0, end));
    encoded.remove_prefix(end + 1);
  }
  if (fields.size() < kFixedFields || (fields.size() - kFixedFields) % 2 != 0) return std::nullopt;
  Manifest manifest{fields[0], std::strtoll(fields[1].c_str(), nullptr, 10), fields[2], {}};
  if (manifest.bytes < 0 || manifest.bytes > kMostBytes) return std::nullopt;
  for (size_t i = kFixedFields; i < fields.size(); i += 2) {
    manifest.notes.emplace_hint(manifest.notes.end(), std::move(fields[i]),
                                std::move(fields[i + 1]));
  }
  return manifest;
}

}  // namespace bitkiln::jit
