#include "builder/default_flags.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <map>
#include <set>

#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

bool contains(const Words& words, const std::string& word) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

// "O0" to "O3", or empty for no flag.
std::string optimization_level(const FlagOptions& options) {
  constexpr const char* kVariable = "GPTQMODEL_NVCC_COMPILE_LEVEL";
  const char* overriding = std::getenv(kVariable);  // set but empty means no flag
  const std::string given = overriding != nullptr ? overriding : options.level;
  std::string level(trimmed(given));
  if (level.starts_with('-')) level.erase(0, 1);
  for (char& c : level) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  if (contains({"O0", "O1", "O2", "O3"}, level)) return level;
  if (contains({"", "NONE", "NOOPT", "NO_OPT", "OFF", "DISABLE", "0"}, level)) return "";
  fail("{} is '{}'; expected O0, O1, O2, O3 or NONE",
       overriding != nullptr ? kVariable : "opt_level", given);
}

// The names that torch accepts for whole generations.
Words expand_generation(const std::string& entry) {
  static const std::map<std::string, Words> generations = {
      {"Pascal", {"6.0", "6.1+PTX"}}, {"Volta", {"7.0+PTX"}},
      {"Turing", {"7.5+PTX"}},        {"Ampere", {"8.0", "8.6+PTX"}},
      {"Ampere+Tegra", {"8.7"}},      {"Ada", {"8.9+PTX"}},
      {"Hopper", {"9.0+PTX"}},        {"Blackwell", {"10.0", "10.3", "12.0", "12.1+PTX"}},
      {"Blackwell+Tegra", {"11.0"}}};
  const auto found = generations.find(entry);
  return found != generations.end() ? found->second : Words{entry};
}

Words visible_entries(const Gpus& gpus) {
  std::set<int> capabilities;
  for (const int capability : gpus.visible) {
    capabilities.insert(gpus.highest_supported > 0 ? std::min(capability, gpus.highest_supported)
                                                   : capability);
  }
  Words entries;
  for (const int value : capabilities) entries.push_back(text("{}.{}", value / 10, value % 10));
  return entries;
}

// "90a" for "9.0a".
std::string target_of(std::string entry) {
  const size_t dot = entry.find_first_not_of("0123456789");
  const std::string rest = dot == 0 || dot == std::string::npos ? "" : entry.substr(dot);
  if (rest.size() < 2 || rest[0] != '.' || std::isdigit(static_cast<unsigned char>(rest[1])) == 0 ||
      !contains({"", "a", "f"}, rest.substr(2))) {
    fail("TORCH_CUDA_ARCH_LIST has '{}'; expected entries such as 8.0, 9.0a or 12.0+PTX", entry);
  }
  return entry.erase(dot, 1);
}

}  // namespace

Words default_cflags(const FlagOptions& options) {
  Words flags;
  if (const std::string level = optimization_level(options); !level.empty()) {
    flags.push_back("-" + level);
  }
  flags.push_back("-std=" + options.standard);
  if (options.enable_bf16) flags.emplace_back("-DENABLE_BF16");
  if (options.cxx11_abi) flags.push_back(text("-D_GLIBCXX_USE_CXX11_ABI={:d}", *options.cxx11_abi));
  return flags;
}

Words default_cuda_cflags(const FlagOptions& options) {
  Words flags = default_cflags(options);
  const std::string level = optimization_level(options);
  if (options.parallel) {
    std::string threads = options.threads;
    if (threads.empty()) threads = trimmed(environment("NVCC_THREADS"));
    append(flags, {"--threads", threads.empty() ? "8" : threads});
    if (!level.empty()) flags.push_back("--optimize=" + level.substr(1));
  }
  if (options.ptxas_optimizations) {
    append(flags, {"-Xptxas", text("{}{}-dlcm=ca", options.ptxas_verbose ? "-v," : "",
                                   level.empty() ? "" : "-" + level + ",")});
  }
  if (options.line_info) flags.emplace_back("-lineinfo");
  if (options.compress_fatbin) append(flags, {"-Xfatbin", "-compress-all"});
  if (options.suppress_diagnostics) flags.emplace_back("-diag-suppress=179,39,177");
  return flags;
}

Words cuda_arch_flags(const Gpus& gpus) {
  constexpr std::string_view kPtx = "+PTX";
  Words entries;
  for (const std::string& entry : split(environment("TORCH_CUDA_ARCH_LIST"), ";, \t\n")) {
    append(entries, entry == "native" ? visible_entries(gpus) : expand_generation(entry));
  }
  if (entries.empty()) {
    // With PTX for the newest, which also serves a GPU that was taken for an older one.
    entries = visible_entries(gpus);
    if (!entries.empty()) entries.back() += kPtx;
  } else if (gpus.merge_visible) {
    append(entries, visible_entries(gpus));
  }
  Words flags;
  const auto add = [&](const std::string& target, const char* code) {
    const std::string flag = text("-gencode=arch=compute_{0},code={1}_{0}", target, code);
    if (!contains(flags, flag)) flags.push_back(flag);
  };
  for (const std::string& entry : entries) {
    const bool ptx = entry.ends_with(kPtx);
    const std::string target = target_of(entry.substr(0, entry.size() - (ptx ? kPtx.size() : 0)));
    add(target, "sm");
    if (ptx) add(target, "compute");
  }
  return flags;
}

}  // namespace bitkiln::jit
