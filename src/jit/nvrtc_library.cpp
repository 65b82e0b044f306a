#include "jit/nvrtc_library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "base/error.hpp"
#include "jit/files.hpp"
#include "jit/nvrtc.hpp"

namespace bitkiln::jit {
namespace {

constexpr std::array kSonames = {"libnvrtc.so.13", "libnvrtc.so.12"};

struct Search {
  std::mutex mutex;
  std::vector<std::string> directories;
  std::map<std::pair<int, int>, NvrtcLibrary> chosen;  // by the driver's major and the capability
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
  int (*count_capabilities)(int*) = nullptr;
  int (*get_capabilities)(int*) = nullptr;
  int count = 0;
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
                        bind(handle, "nvrtcGetNumSupportedArchs", count_capabilities) &&
                        bind(handle, "nvrtcGetSupportedArchs", get_capabilities) &&
                        get_version(&major, &minor) == 0 && count_capabilities(&count) == 0 &&
                        ::dladdr(reinterpret_cast<void*>(get_version), &origin) != 0;
  if (!complete) return std::nullopt;
  library.capabilities.resize(count);
  if (get_capabilities(library.capabilities.data()) != 0) return std::nullopt;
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

constexpr int kAnyCapability = 0;

// The first NVRTC that suits the driver and lists the capability, or null.
const NvrtcLibrary* choose(int driver_version, int capability) {
  Search& state = search();
  const std::lock_guard guard(state.mutex);
  const std::pair key{cuda_major(driver_version), capability};
  if (const auto known = state.chosen.find(key); known != state.chosen.end()) return &known->second;
  for (const Candidate& candidate : candidates(state.directories)) {
    const std::optional<NvrtcLibrary> library = open(candidate);
    if (!library || !driver_loads(driver_version, library->version)) continue;
    if (capability != kAnyCapability && std::ranges::count(library->capabilities, capability) == 0)
      continue;
    load_builtins(*library);
    log(text("using NVRTC {} from {}", cuda_version_text(library->version), library->path));
    return &(state.chosen[key] = *library);
  }
  return nullptr;
}

// For messages: "NVRTC 12.6 (path), NVRTC 13.0 (path)", or nothing.
std::string describe_installed() {
  Search& state = search();
  const std::lock_guard guard(state.mutex);
  std::set<std::string> paths;
  std::string description;
  for (const Candidate& candidate : candidates(state.directories)) {
    const std::optional<NvrtcLibrary> library = open(candidate);
    if (!library || !paths.insert(library->path).second) continue;
    description += text("{}NVRTC {} ({})", description.empty() ? "" : ", ",
                        cuda_version_text(library->version), library->path);
  }
  return description;
}

// 90 for "sm_90a".
int capability_of(const std::string& arch) {
  constexpr std::string_view kPrefix = "sm_";
  int capability = 0;
  if (arch.starts_with(kPrefix))
    std::from_chars(arch.data() + kPrefix.size(), arch.data() + arch.size(), capability);
  if (capability <= 0) fail("'{}' is not a real GPU architecture such as sm_90a", arch);
  return capability;
}

}  // namespace

std::string cuda_version_text(int version) {
  return text("{}.{}", cuda_major(version), version % 1000 / 10);
}

const NvrtcLibrary& nvrtc_library(int driver_version) {
  if (const NvrtcLibrary* library = choose(driver_version, kAnyCapability)) return *library;
  if (const std::string too_new = describe_installed(); !too_new.empty()) {
    fail(
        "the GPU driver supports CUDA {} and cannot load kernels from {}. Update the driver, or "
        "install an NVRTC that it supports (CUDA 12: pip install nvidia-cuda-nvrtc-cu12)",
        cuda_version_text(driver_version), too_new);
  }
  fail(
      "NVRTC (libnvrtc.so.13 or .12) was not found. It comes with CUDA builds of torch, with the "
      "nvidia-cuda-nvrtc and nvidia-cuda-nvrtc-cu12 wheels, and with the toolkit (set CUDA_HOME)");
}

NvrtcTarget nvrtc_target(int driver_version, const std::string& arch) {
  const int capability = capability_of(arch);
  if (const NvrtcLibrary* library = choose(driver_version, capability)) return {library, arch};
  // A GPU runs the cubins of its major version's first architecture. The nearest earlier one would
  // not do: sm_101 is a Tegra, whose cubins no sm_103 runs. A suffix, as in sm_90a, asks for
  // instructions that only that very architecture has.
  const int first = capability / 10 * 10;
  if (first != kAnyCapability && arch == text("sm_{}", capability)) {
    if (const NvrtcLibrary* library = choose(driver_version, first))
      return {library, text("sm_{}", first)};
  }
  nvrtc_library(driver_version);  // throws a better message if there is no usable NVRTC at all
  fail(
      "no NVRTC that suits the driver compiles for {}; found {}. Install a later one: pip install "
      "-U nvidia-cuda-nvrtc, or nvidia-cuda-nvrtc-cu12 with a driver for CUDA 12",
      arch, describe_installed());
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
