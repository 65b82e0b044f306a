// Asks for one kernel and says how it came. The tests steer it by variables:
//   NVRTC_DIRECTORY, SECOND_NVRTC_DIRECTORY, DRIVER_VERSION, FAULT, which is "lagging" or "full",
//   and ARCH, with which it prints the compiler's log instead.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "base/error.hpp"
#include "jit/files.hpp"
#include "jit/nvrtc.hpp"

using namespace bitkiln;

// The C library gives these parameters reserved names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

// A lagging network file system: the target of a rename exists, yet nothing can be found there.
extern "C" int rename(const char* old_path, const char* new_path) noexcept {
  if (environment("FAULT") != "lagging") return ::renameat(AT_FDCWD, old_path, AT_FDCWD, new_path);
  errno = ENOTEMPTY;
  return -1;
}

extern "C" ssize_t write(int file, const void* bytes, size_t size) {
  if (environment("FAULT") != "full") return ::syscall(SYS_write, file, bytes, size);
  errno = ENOSPC;
  return -1;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main() {
  try {
    for (const char* variable : {"NVRTC_DIRECTORY", "SECOND_NVRTC_DIRECTORY"}) {
      if (!environment(variable).empty()) jit::add_nvrtc_directory(environment(variable));
    }
    const std::string arch = environment("ARCH");
    const std::string source = "extern \"C\" __global__ void one(float* x) { *x = 1; }";
    const jit::Cubin cubin = jit::compile_cubin({"one",
                                                 source,
                                                 {},
                                                 arch.empty() ? "sm_80" : arch,
                                                 std::atoi(environment("DRIVER_VERSION").c_str())});
    if (!arch.empty()) {
      std::printf("%s", cubin.report.c_str());
      return 0;
    }
    const bool loaded = jit::read_file("/proc/self/maps")->find("libnvrtc") != std::string::npos;
    const char* maker = cubin.image == source                ? "the stand-in"
                        : cubin.image.starts_with("\177ELF") ? "NVRTC"
                                                             : "nobody";
    std::printf("%s by %s%s", cubin.from_cache ? "cached" : "compiled", maker,
                cubin.from_cache && loaded ? ", with NVRTC loaded" : "");
    return 0;
  } catch (const Error& error) {
    std::printf("%s", error.what());
    return 1;
  }
}
