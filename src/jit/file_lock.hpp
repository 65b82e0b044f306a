#pragma once

#include <optional>

#include "jit/files.hpp"

namespace bitkiln::jit {

// An advisory lock that the kernel frees when its holder dies. Where the file cannot be made or
// the file system has no locks, taking one succeeds and excludes nobody: locks only save work.
class FileLock {
 public:
  enum class Kind {
    kShared,     // creates nothing, so it works on a read-only file system
    kExclusive,  // creates the file
    kTransient,  // exclusive, and removes the file on release
  };

  // Nothing if another holder is in the way. Never waits.
  static std::optional<FileLock> try_take(const fs::path& path, Kind kind);

  FileLock() = default;
  FileLock(FileLock&&) noexcept = default;
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

 private:
  Descriptor file_;
  fs::path remove_on_release_;
  int holder_ = 0;  // a forked child shares the descriptor, and must not release it
};

}  // namespace bitkiln::jit
