#include "formats/containers/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "base/error.hpp"

namespace bitkiln {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

// Holding a descriptor for each of thousands of shards would leave the program none of its own.
bool can_be_spared(int descriptor) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && std::cmp_less(descriptor, limit.rlim_cur / 4);
}

}  // namespace

class FileMapping {
 public:
  FileMapping(const std::filesystem::path& path, int descriptor, const struct stat& status)
      : path_(std::filesystem::absolute(path)),
        status_(status),
        address_(mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0)) {
    if (address_ == MAP_FAILED) fail("cannot map {} into memory: {}", path.native(), last_error());
    if (can_be_spared(descriptor)) descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  }
  FileMapping(const FileMapping&) = delete;
  FileMapping& operator=(const FileMapping&) = delete;
  ~FileMapping() {
    munmap(address_, status_.st_size);
    if (descriptor_ >= 0) close(descriptor_);
  }

  std::string_view bytes() const {
    return {static_cast<const char*>(address_), static_cast<size_t>(status_.st_size)};
  }

  void check_unchanged() const {
    struct stat now {};
    const int result = descriptor_ >= 0 ? fstat(descriptor_, &now) : stat(path_.c_str(), &now);
    if (result != 0 || now.st_dev != status_.st_dev || now.st_ino != status_.st_ino) return;
    if (now.st_size != status_.st_size || now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec) {
      fail<FormatError>("{} has changed since it was opened; open it again", path_);
    }
  }

 private:
  std::string path_;
  struct stat status_;
  void* address_;
  int descriptor_ = -1;  // follows the file if it moves
};

void check_unchanged(const FileMapping& mapping) { mapping.check_unchanged(); }

void MappedFile::release_pages() const {
  madvise(const_cast<char*>(bytes.data()), bytes.size(), MADV_DONTNEED);
}

MappedFile map_file(const std::filesystem::path& path, int64_t max_bytes) {
  const std::string& name = path.native();
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  int descriptor = open(name.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const bool absent = errno == ENOENT;
    const std::string cause = last_error();
    if (absent && is_listed(path)) {
      fail<FormatError>("{} is a symbolic link to a missing file; download it again", name);
    }
    fail<FormatError>("cannot open {}: {}", name, cause);
  }
  const std::unique_ptr<int, void (*)(const int*)> closer(&descriptor,
                                                          [](const int* open) { close(*open); });
  struct stat status {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    fail<FormatError>("{} is not a regular file", name);
  }
  if (status.st_size == 0) fail<FormatError>("{} is empty; was its download cut short?", name);
  if (status.st_size > max_bytes) {
    fail<FormatError>("{} has {} bytes, above the limit of {}", name, status.st_size, max_bytes);
  }
  const auto mapping = std::make_shared<const FileMapping>(path, descriptor, status);
  MappedFile file{mapping->bytes(), mapping};
  if (file.bytes.starts_with("version https://git-lfs")) {
    fail<FormatError>("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", name);
  }
  return file;
}

bool is_listed(const std::filesystem::path& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return false;
  if (!S_ISLNK(status.st_mode)) return true;
  std::error_code ignored;
  return stat(path.c_str(), &status) == 0 ||
         !std::filesystem::read_symlink(path, ignored).native().starts_with(".bitkiln-saving/");
}

}  // namespace bitkiln
