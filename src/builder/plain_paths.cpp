#include "builder/plain_paths.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>

namespace bitkiln::jit {

bool PlainPaths::is_plain(std::string_view word) {
  return std::all_of(word.begin(), word.end(), [](unsigned char c) {
    return (c < 128 && std::isalnum(c) != 0) ||
           std::string_view("/._+-").find(static_cast<char>(c)) != std::string::npos;
  });
}

std::string PlainPaths::spell(const fs::path& path) {
  if (is_plain(path.native())) return path;
  std::error_code ignored;
  if (fs::is_regular_file(path, ignored)) return spell(path.parent_path()) / path.filename();
  const auto [known, is_new] = aliases_.try_emplace(path);
  Alias& alias = known->second;
  if (is_new) {
    // For a directory that does not exist, the alias does not exist either.
    alias.directory = Descriptor(::open(path.c_str(), O_PATH | O_CLOEXEC));
    alias.name = text("/proc/{}/fd/{}", ::getpid(), alias.directory.number());
  }
  return alias.name;
}

std::string PlainPaths::restore(std::string spelt) const {
  for (const auto& [directory, alias] : aliases_) {
    const std::string from = alias.name + "/";
    const std::string to = directory / "";
    for (size_t at = spelt.find(from); at != std::string::npos;
         at = spelt.find(from, at + to.size())) {
      spelt.replace(at, from.size(), to);
    }
  }
  return spelt;
}

}  // namespace bitkiln::jit
