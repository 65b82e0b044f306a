#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string_view>

namespace bitkiln {

// A file's bytes, mapped read-only for as long as a copy of `owner` lives.
struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<const void> owner;

  // Lets go of the pages that have been read. They come back from the file when they are needed.
  void release_pages() const;
};

// Throws a FormatError unless `path` leads to a regular file of at most `max_bytes`, with content.
MappedFile map_file(const std::filesystem::path& path,
                    int64_t max_bytes = std::numeric_limits<int64_t>::max());

// True for a broken symbolic link too, so that opening it reports the fault.
bool is_listed(const std::filesystem::path& path);

}  // namespace bitkiln
