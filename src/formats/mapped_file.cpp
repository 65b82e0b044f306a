#include "formats/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "core/error.hpp"

namespace bitkiln {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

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
  const auto size = static_cast<size_t>(status.st_size);
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) fail("cannot map {} into memory: {}", name, last_error());
  MappedFile file{{static_cast<const char*>(address), size},
                  std::shared_ptr<void>(address, [size](void* mapped) { munmap(mapped, size); })};
  if (file.bytes.starts_with("version https://git-lfs")) {
    fail<FormatError>("{} is a Git LFS pointer, not the file itself; run `git lfs pull`", name);
  }
  return file;
}

bool is_listed(const std::filesystem::path& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

}  // namespace bitkiln
