#include "jit/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace bitkiln::jit {
namespace {

bool still_named(const Descriptor& file, const fs::path& path) {
  struct stat opened {};
  struct stat named {};
  return ::fstat(file.number(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

std::optional<FileLock> FileLock::try_take(const fs::path& path, Kind kind) {
  const bool shared = kind == Kind::kShared;
  const int access = shared ? O_RDONLY : O_RDWR | O_CREAT;
  Descriptor file(::open(path.c_str(), access | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0644));
  if (!file) return FileLock();
  if (::flock(file.number(), (shared ? LOCK_SH : LOCK_EX) | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return std::nullopt;
    return FileLock();
  }
  // The last holder may have removed the file between our open and our flock.
  if (!still_named(file, path)) return std::nullopt;
  FileLock lock;
  lock.file_ = std::move(file);
  lock.holder_ = ::getpid();
  if (kind == Kind::kTransient) lock.remove_on_release_ = path;
  return lock;
}

FileLock::~FileLock() {
  if (!file_ || holder_ != ::getpid()) return;
  if (!remove_on_release_.empty()) ::unlink(remove_on_release_.c_str());
  ::flock(file_.number(), LOCK_UN);
}

}  // namespace bitkiln::jit
