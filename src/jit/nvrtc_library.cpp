#include "jit/nvrtc_library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.hpp"
#include "jit/files.hpp"
#include "jit/nvrtc.hpp"

namespace bitkiln::jit {
namespace {

constexpr std::array kSonames = {"libnvrtc.so.13", "libnvrtc.so.12"};

struct Search {
  std::mutex mutex;
  std::vector<std::string> directories;
  std::map<int, NvrtcLibrary> by_driver_major;
};

Search& search() {
  static Search instance;
  return instance;
}

struct Candidate {
  std::string name;
  int mode = 0;
};

std::vector<Candidate> candidates(const std::vector<std::string>& preferred_directories) {
  std::vector<Candidate> found;
  const auto add = [&](const fs::path& directory, int mode = 0) {
    for (const char* soname : kSonames) found.push_back({directory / soname, mode});
  };
  add("", RTLD_NOLOAD);
  for (const std::string& directory : preferred_directories) add(directory);
  add("");
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
    const fs::path home = environment(variable);
    if (home.empty()) continue;
    add(home / "lib64");
    add(home / "lib");
  }
  add("/usr/local/cuda/lib64");
  add("/opt/cuda/lib64");
  const std::vector<fs::path> installed = children("/usr/local");
  for (auto home = installed.rbegin(); home != installed.rend(); ++home) {
    if (home->filename().native().starts_with("cuda-")) add(*home / "lib64");
  }
  return found;
}

template <class Function>
bool bind(void* handle, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(::dlsym(handle, name));
  return function != nullptr;
}

std::optional<NvrtcLibrary> open(const Candidate& candidate) {
  void* handle = ::dlopen(candidate.name.c_str(), RTLD_NOW | RTLD_LOCAL | candidate.mode);
  NvrtcLibrary library;
  int (*get_version)(int*, int*) = nullptr;
  int major = 0;
  int minor = 0;
  Dl_info origin{};
  const bool complete = handle != nullptr && bind(handle, "nvrtcVersion", get_version) &&
                        bind(handle, "nvrtcGetErrorString", library.error_string) &&
                        bind(handle, "nvrtcCreateProgram", library.create_program) &&
                        bind(handle, "nvrtcDestroyProgram", library.destroy_program) &&
                        bind(handle, "nvrtcCompileProgram", library.compile_program) &&
                        bind(handle, "nvrtcGetProgramLogSize", library.log_size) &&
                        bind(handle, "nvrtcGetProgramLog", library.log) &&
                        bind(handle, "nvrtcGetCUBINSize", library.cubin_size) &&
                        bind(handle, "nvrtcGetCUBIN", library.cubin) &&
                        get_version(&major, &minor) == 0 &&
                        ::dladdr(reinterpret_cast<void*>(get_version), &origin) != 0;
  if (!complete) return std::nullopt;
  library.path = origin.dli_fname;
  library.version = major * 1000 + minor * 10;
  return library;
}

// NVRTC opens its builtins by bare name, which the loader does not find inside a wheel unless
// they are loaded already.
void load_builtins(const NvrtcLibrary& library) {
  const fs::path builtins = fs::path(library.path).parent_path() /
                            ("libnvrtc-builtins.so." + cuda_version_text(library.version));
  ::dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

std::string cuda_version_text(int version) {
  return text("{}.{}", cuda_major(version), version % 1000 / 10);
}

const NvrtcLibrary& nvrtc_library(int driver_version) {
  Search& state = search();
  const std::lock_guard guard(state.mutex);
  const auto known = state.by_driver_major.find(cuda_major(driver_version));
  if (known != state.by_driver_major.end()) return known->second;

  std::optional<NvrtcLibrary> too_new;
  for (const Candidate& candidate : candidates(state.directories)) {
    const std::optional<NvrtcLibrary> library = open(candidate);
    if (!library) continue;
    if (driver_loads(driver_version, library->version)) {
      load_builtins(*library);
      log(text("using NVRTC {} from {}", cuda_version_text(library->version), library->path));
      return state.by_driver_major[cuda_major(driver_version)] = *library;
    }
    if (!too_new) too_new = library;
  }
  if (too_new) {
    fail(
        "the GPU driver supports CUDA {} and cannot load kernels from NVRTC {} ({}). Update the "
        "driver, or install an NVRTC that it supports (CUDA 12: pip install "
        "nvidia-cuda-nvrtc-cu12)",
        cuda_version_text(driver_version), cuda_version_text(too_new->version), too_new->path);
  }
  fail(
      "NVRTC (libnvrtc.so.13 or .12) was not found. It comes with CUDA builds of torch, with the "
      "nvidia-cuda-nvrtc and nvidia-cuda-nvrtc-cu12 wheels, and with the toolkit (set CUDA_HOME)");
}

void add_nvrtc_directory(const std::string& directory) {
  Search& state = search();
  const std::lock_guard guard(state.mutex);
  if (std::count(state.directories.begin(), state.directories.end(), directory) == 0) {
    state.directories.push_back(directory);
  }
}

int nvrtc_version(int driver_version) { return nvrtc_library(driver_version).version; }

}  // namespace bitkiln::jit
