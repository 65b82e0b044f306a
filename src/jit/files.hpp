#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace bitkiln::jit {

namespace fs = std::filesystem;

// An open file descriptor, or none, which tests false.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

 private:
  int number_;
};

// What errno says, in words.
std::string system_error_text();

// Nothing unless `path` is a readable, regular file.
std::optional<std::string> read_file(const fs::path& path);

void write_file(const fs::path& path, std::string_view content);

// A directory's children, sorted. Empty if it cannot be read.
std::vector<fs::path> children(const fs::path& directory);

// False too if the path cannot be examined.
bool is_present(const fs::path& path);

// Absolute, and without links and dots as far as the path exists.
fs::path resolved(const fs::path& path);

// The same for all but the file's own name: a compiler looks for a linked source's headers beside
// the link.
fs::path resolved_parent(const fs::path& path);

// What follows `directory` in `path`, if that begins with it. Compares spellings, not files.
std::optional<std::string> below(std::string_view directory, std::string_view path);

// A 128-bit hash, as 32 hexadecimal digits.
std::string digest(std::string_view content);
std::optional<std::string> digest_file(const fs::path& path);

// One digest of several fields, in which their boundaries count.
std::string digest_fields(const std::vector<std::string_view>& fields);

}  // namespace bitkiln::jit
