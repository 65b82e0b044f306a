#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "jit/files.hpp"

namespace bitkiln::jit {

// What an entry's maker wants remembered, such as its compiler and the files that it read.
using Notes = std::map<std::string, std::string>;

// The description of an entry of the store. Its digest is the entry's name.
struct Manifest {
  std::string label;
  int64_t bytes = 0;
  std::string checksum;  // of the names and contents of all its files
  Notes notes;

  // Measures the files under `directory`. Throws unless all are plain files and directories.
  static Manifest of(const fs::path& directory);

  // NUL-terminated fields, because paths and flags may hold any other byte.
  std::string encode() const;
  static std::optional<Manifest> decode(std::string_view encoded);
};

}  // namespace bitkiln::jit
