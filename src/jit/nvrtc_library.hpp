#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace bitkiln::jit {

// The part of NVRTC's interface that we call, so that building needs no CUDA header. Each function
// returns 0 on success.
struct NvrtcLibrary {
  using Program = struct NvrtcProgram*;

  std::string path;
  int version = 0;                // 13000 for 13.0
  std::vector<int> capabilities;  // those that it compiles for: 90 for sm_90 and sm_90a

  const char* (*error_string)(int status) = nullptr;
  int (*create_program)(Program*, const char* source, const char* name, int header_count,
                        const char* const* headers, const char* const* header_names) = nullptr;
  int (*destroy_program)(Program*) = nullptr;
  int (*compile_program)(Program, int option_count, const char* const* options) = nullptr;
  int (*log_size)(Program, size_t*) = nullptr;
  int (*log)(Program, char*) = nullptr;
  int (*cubin_size)(Program, size_t*) = nullptr;
  int (*cubin)(Program, char*) = nullptr;
};

constexpr int cuda_major(int version) { return version / 1000; }

// Whether a driver loads what a compiler made. A driver version of 0 stands for any.
constexpr bool driver_loads(int driver_version, int compiler_version) {
  return driver_version == 0 || cuda_major(compiler_version) <= cuda_major(driver_version);
}

// "12.8" for 12080.
std::string cuda_version_text(int version);

// The preferred NVRTC among those whose cubins the driver loads. It stays loaded.
const NvrtcLibrary& nvrtc_library(int driver_version);

struct NvrtcTarget {
  const NvrtcLibrary* library = nullptr;
  std::string arch;  // what to compile for
};

// The preferred NVRTC that lists `arch`. Failing that, one that lists an earlier architecture whose
// cubins run on it. Throws, naming those that were found, if there is neither.
NvrtcTarget nvrtc_target(int driver_version, const std::string& arch);

}  // namespace bitkiln::jit
