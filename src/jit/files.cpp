#include "jit/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.hpp"
#include "base/hash.hpp"

namespace bitkiln::jit {
namespace {

template <class Consumer>
bool read_pieces(const fs::path& path, const Consumer& consume) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || ::fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  std::array<char, 32768> buffer;  // NOLINT(*-member-init): read() fills it
  while (true) {
    const ssize_t count = ::read(file.number(), buffer.data(), buffer.size());
    if (count == 0) return true;
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) consume(std::string_view(buffer.data(), count));
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

std::string system_error_text() { return std::generic_category().message(errno); }

std::optional<std::string> read_file(const fs::path& path) {
  std::string content;
  if (!read_pieces(path, [&](std::string_view piece) { content += piece; })) return std::nullopt;
  return content;
}

void write_file(const fs::path& path, std::string_view content) {
  const Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644));
  if (!file) fail("cannot create {}: {}", path.string(), system_error_text());
  while (!content.empty()) {
    const ssize_t count = ::write(file.number(), content.data(), content.size());
    if (count < 0 && errno != EINTR) {
      fail("cannot write {}: {}", path.string(), system_error_text());
    }
    if (count > 0) content.remove_prefix(count);
  }
}

std::vector<fs::path> children(const fs::path& directory) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
    paths.push_back(it->path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

bool is_present(const fs::path& path) { return ::access(path.c_str(), F_OK) == 0; }

fs::path resolved(const fs::path& path) {
  const fs::path absolute = fs::absolute(path.empty() ? "." : path);
  std::error_code error;
  if (fs::path whole = fs::canonical(absolute, error); !error) return whole;  // half the calls
  const fs::path result = fs::weakly_canonical(absolute, error);
  if (error) return absolute;
  return result.has_filename() ? result : result.parent_path();
}

fs::path resolved_parent(const fs::path& path) {
  return resolved(path.parent_path()) / path.filename();
}

std::optional<std::string> below(std::string_view directory, std::string_view path) {
  while (directory.ends_with('/')) directory.remove_suffix(1);
  if (!path.starts_with(directory)) return std::nullopt;
  path.remove_prefix(directory.size());
  if (!path.empty() && path.front() != '/') return std::nullopt;
  while (path.starts_with('/')) path.remove_prefix(1);
  return std::string(path);
}

std::string digest(std::string_view content) {
  Hasher hasher;
  hasher.add(content);
  return hasher.finish();
}

std::optional<std::string> digest_file(const fs::path& path) {
  Hasher hasher;
  if (!read_pieces(path, [&](std::string_view piece) { hasher.add(piece); })) return std::nullopt;
  return hasher.finish();
}

std::string digest_fields(const std::vector<std::string_view>& fields) {
  Hasher hasher;
  for (const std::string_view field : fields) {
    hasher.add(text("{}:", field.size()));
    hasher.add(field);
  }
  return hasher.finish();
}

}  // namespace bitkiln::jit
