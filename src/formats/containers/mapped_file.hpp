#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string_view>

namespace bitkiln {

class FileMapping;

// Throws a FormatError if the file has been written to since it was mapped. Its pages would then
// hold other bytes or, past its new end, raise SIGBUS. Moving or deleting a file does no harm.
void check_unchanged(const FileMapping& mapping);

// A file's bytes, mapped read-only for as long as a copy of `owner` lives.
struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<const FileMapping> owner;

  // Lets go of the pages that have been read. They come back from the file when they are needed.
  void release_pages() const;
};

// Throws a FormatError unless `path` leads to a regular file of at most `max_bytes`, with content.
MappedFile map_file(const std::filesystem::path& path,
                    int64_t max_bytes = std::numeric_limits<int64_t>::max());

// True for a broken symbolic link too, so that opening it reports the fault. The exception is a
// link by which an interrupted save marks a file as absent (see docs/saving.md).
bool is_listed(const std::filesystem::path& path);

}  // namespace bitkiln
