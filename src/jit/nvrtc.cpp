#include "jit/nvrtc.hpp"

#include <array>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "base/error.hpp"
#include "jit/nvrtc_library.hpp"
#include "jit/store.hpp"

namespace bitkiln::jit {
namespace {

constexpr std::array kOptions = {"--std=c++20", "--device-as-default-execution-space",
                                 "--ptxas-options=-v"};
constexpr const char* kImageFile = "kernel.cubin";
constexpr const char* kReportFile = "ptxas.txt";
constexpr const char* kVersionNote = "nvrtc";

// A kernel compiles in about a second. Past this, the lock's holder is taken to be stuck.
constexpr double kPatienceSeconds = 30;

Key key_of(const CubinRequest& request) {
  std::vector<std::string_view> fields = {request.arch, request.source};
  fields.insert(fields.end(), kOptions.begin(), kOptions.end());
  for (const SourceFile& header : request.headers) {
    fields.push_back(header.name);
    fields.push_back(header.text);
  }
  return {"cubin", digest_fields(fields), text("{} for {}", request.label, request.arch)};
}

// Kernels do not need a cache, so one that cannot be trusted is reported and left out.
Store trusted_store() {
  try {
    return Store();
  } catch (const Error& error) {
    static std::once_flag reported;
    std::call_once(reported, [&] { warn(text("kernels are not cached: {}", error.what())); });
    return Store(fs::path());
  }
}

std::optional<Cubin> find(const Store& store, const Key& key, int driver_version) {
  const auto entry = store.find(key, [&](const Notes& notes) {
    const auto version = notes.find(kVersionNote);
    if (version == notes.end()) return false;
    const std::string& digits = version->second;
    int number = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), number);
    return number > 0 && driver_loads(driver_version, number);
  });
  if (!entry) return std::nullopt;
  auto image = read_file(entry->files() / kImageFile);
  auto report = read_file(entry->files() / kReportFile);
  if (!image || !report) return std::nullopt;
  log(text("cache hit: {}", key.label));
  return Cubin{std::move(*image), std::move(*report), true};
}

void keep(const Store& store, const Key& key, const Cubin& cubin, int version) {
  auto draft = store.try_draft();
  if (!draft) return;
  try {
    write_file(draft->files() / kImageFile, cubin.image);
    write_file(draft->files() / kReportFile, cubin.report);
    store.publish(std::move(*draft), key, {{kVersionNote, std::to_string(version)}});
  } catch (const Error& error) {
    warn(text("{} is not cached: {}", key.label, error.what()));
  }
}

std::vector<const char*> pointers(const std::vector<std::string>& strings) {
  std::vector<const char*> result;
  result.reserve(strings.size());
  for (const std::string& string : strings) result.push_back(string.c_str());
  return result;
}

std::vector<std::string> options_for(const NvrtcLibrary& nvrtc, const std::string& arch) {
  std::vector<std::string> options(kOptions.begin(), kOptions.end());
  options.push_back("--gpu-architecture=" + arch);
  // Leaves out the texture and runtime declarations, whose parsing is most of a small compile.
  if (nvrtc.version >= 12040) options.emplace_back("--minimal");
  // NVRTC's own cache starts the driver, writes to the home directory and drops ptxas's report.
  if (nvrtc.version >= 12090) options.emplace_back("--no-cache");
  return options;
}

Cubin compile(const NvrtcTarget& target, const CubinRequest& request) {
  const NvrtcLibrary& nvrtc = *target.library;
  Cubin cubin;
  const auto check = [&](int status) {
    if (status == 0) return;
    fail("NVRTC {} cannot compile {} for {}: {}\n{}", cuda_version_text(nvrtc.version),
         request.label, target.arch, nvrtc.error_string(status), cubin.report);
  };
  std::vector<std::string> names;
  std::vector<std::string> texts;
  for (const SourceFile& header : request.headers) {
    names.emplace_back(header.name);
    texts.emplace_back(header.text);
  }
  NvrtcLibrary::Program program = nullptr;
  check(nvrtc.create_program(&program, request.source.c_str(), "kernel.cu",
                             static_cast<int>(names.size()), pointers(texts).data(),
                             pointers(names).data()));
  const std::unique_ptr<NvrtcLibrary::Program, int (*)(NvrtcLibrary::Program*)> owner(
      &program, nvrtc.destroy_program);

  const std::vector<std::string> options = options_for(nvrtc, target.arch);
  const int status =
      nvrtc.compile_program(program, static_cast<int>(options.size()), pointers(options).data());
  size_t size = 0;
  check(nvrtc.log_size(program, &size));
  std::vector<char> report(size + 1);
  check(nvrtc.log(program, report.data()));
  cubin.report = report.data();
  check(status);

  check(nvrtc.cubin_size(program, &size));
  cubin.image.resize(size);
  check(nvrtc.cubin(program, cubin.image.data()));
  return cubin;
}

}  // namespace

Cubin compile_cubin(const CubinRequest& request) {
  const Store store = trusted_store();
  const Key key = key_of(request);
  if (auto cubin = find(store, key, request.driver_version)) return std::move(*cubin);
  check_miss_allowed(key, store.root());

  const auto lock = store.lock(key, [](double waited) { return waited < kPatienceSeconds; });
  if (auto cubin = find(store, key, request.driver_version)) return std::move(*cubin);

  const auto start = std::chrono::steady_clock::now();
  const NvrtcTarget target = nvrtc_target(request.driver_version, request.arch);
  Cubin cubin = compile(target, request);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  log(text("compiled {} in {:.2f} s", key.label, taken.count()));
  keep(store, key, cubin, target.library->version);
  return cubin;
}

}  // namespace bitkiln::jit
