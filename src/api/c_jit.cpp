// The builder and the cache. Python's requests and their answers are JSON.

#include <algorithm>
#include <future>
#include <map>
#include <nlohmann/json.hpp>

#include "api/boundary.hpp"
#include "base/environment.hpp"
#include "builder/build.hpp"
#include "builder/default_flags.hpp"
#include "builder/process.hpp"
#include "builder/toolchain.hpp"
#include "builder/tree.hpp"
#include "cuda/runtime/device.hpp"

namespace bitkiln::api {
namespace {

using Document = nlohmann::json;
using jit::Words;
using Paths = std::vector<jit::fs::path>;

void return_json(const Document& value, const char** result) {
  return_text(value.dump(-1, ' ', false, Document::error_handler_t::replace), result);
}

Paths paths_of(const Words& words) { return {words.begin(), words.end()}; }

jit::fs::path root_of(const Document& request) {
  const std::string root = request.value("cache_root", "");
  return root.empty() ? jit::default_cache_root() : jit::fs::path(root);
}

// For a caller that brings no list of its own. The driver is left alone unless CUDA is compiled.
jit::Gpus gpus_from_driver(const Paths& sources) {
  jit::Gpus gpus;
  if (std::any_of(sources.begin(), sources.end(), jit::is_cuda_source)) {
    for (int i = 0; i < cuda::device_count(); ++i) {
      gpus.visible.push_back(cuda::device(i).capability);
    }
  }
  return gpus;
}

jit::Gpus gpus_of(const Document& gpus) {
  return {gpus.at("visible"), gpus.at("highest_supported"), gpus.at("merge_visible")};
}

jit::Host host_of(const Document& json) {
  jit::Host host;
  for (const Document& set : json.value("headers", Document::array())) {
    host.headers.push_back({set.at("name"), set.at("version"), paths_of(set.at("directories"))});
  }
  host.versions = json.value("versions", jit::Notes());
  host.macros = json.value("macros", Words());
  host.libraries = json.value("libraries", Words());
  host.library_directories = paths_of(json.value("library_directories", Words()));
  host.standard = json.value("standard", host.standard);
  host.stable_abi_only = json.value("stable_abi_only", false);
  host.needs_cuda = json.value("needs_cuda", false);
  host.cuda_wheel_headers = paths_of(json.value("cuda_wheel_headers", Words()));
  return host;
}

jit::BuildRequest build_request_of(const Document& json) {
  const Paths sources = paths_of(json.at("sources"));
  return {.name = json.at("name"),
          .sources = sources,
          .cflags = json.at("cflags"),
          .cuda_cflags = json.at("cuda_cflags"),
          .include_paths = paths_of(json.at("include_paths")),
          .ldflags = json.at("ldflags"),
          .host = host_of(json.value("host", Document::object())),
          .gpus = json.contains("gpus") ? gpus_of(json["gpus"]) : gpus_from_driver(sources),
          .cache_root = root_of(json),
          .rebuild = json.at("rebuild"),
          .verbose = json.at("verbose")};
}

jit::FlagOptions flag_options_of(const Document& json) {
  jit::FlagOptions options;
  options.level = json.at("level");
  options.standard = json.at("standard");
  options.enable_bf16 = json.at("enable_bf16");
  if (!json.at("cxx11_abi").is_null()) options.cxx11_abi = json["cxx11_abi"].get<bool>();
  options.parallel = json.value("parallel", false);
  options.threads = json.value("threads", "");
  options.ptxas_optimizations = json.value("ptxas_optimizations", false);
  options.ptxas_verbose = json.value("ptxas_verbose", false);
  options.line_info = json.value("line_info", false);
  options.compress_fatbin = json.value("compress_fatbin", false);
  options.suppress_diagnostics = json.value("suppress_diagnostics", false);
  return options;
}

Document json_of(const std::vector<jit::Listed>& entries) {
  Document list = Document::array();
  for (const jit::Listed& entry : entries) {
    list.push_back({{"kind", entry.kind},
                    {"name", entry.manifest ? entry.manifest->label : "(unreadable)"},
                    {"bytes", entry.bytes},
                    {"last_used", entry.last_used},
                    {"path", entry.directory.string()}});
  }
  return list;
}

Document tend_cache(const std::string& action, const Document& request) {
  // Looking at a cache and emptying it loads no code, so it need not be a trusted one.
  const jit::Store store = jit::Store::unchecked(root_of(request));
  const std::string size = request.value("max_size", "");
  const int64_t cap = size.empty() ? jit::Store::size_cap() : parse_size(size, "--max-size");
  Document report = {{"root", store.root().string()}, {"max_bytes", cap}};
  if (action == "verify") report["damaged"] = json_of(store.damaged());
  if (action == "prune") report["removed"] = json_of(store.prune(cap));
  if (action == "clear") report["removed"] = json_of(store.clear());
  report["entries"] = json_of(store.list());
  return report;
}

Document answer(const std::string& question, const Document& request) {
  if (question == "flag") return flag_variable(request.get<std::string>().c_str());
  if (question == "cache_root") return root_of(request).string();
  if (question == "cache") return tend_cache(request.at("action"), request);
  if (question == "cache_is_writable") return jit::Store().try_draft().has_value();
  if (question == "compiler") return jit::find_host_compiler().require();
  if (question == "cflags") return jit::default_cflags(flag_options_of(request));
  if (question == "cuda_cflags") return jit::default_cuda_cflags(flag_options_of(request));
  if (question == "arch_flags") return jit::cuda_arch_flags(gpus_of(request));
  if (question == "nvcc_version") return jit::nvcc_version();
  if (question == "directory") return jit::library_directory(build_request_of(request)).string();
  Paths paths;
  if (question == "cuda_headers") {
    paths = jit::cuda_header_directories(host_of(request), request.at("required"));
  } else if (question == "forget") {
    paths = jit::forget_library(jit::Store::unchecked(root_of(request)), request.at("name"));
  } else {
    fail("unknown question '{}'", question);
  }
  return Words(paths.begin(), paths.end());
}

Words words_of(const char* const* list) {
  Words words;
  for (; list != nullptr && *list != nullptr; ++list) words.emplace_back(*list);
  return words;
}

}  // namespace

// Long work on a thread of its own, so that Python stays free to draw progress and to take Ctrl-C.
// It keeps what it made from being deleted.
class JitTask {
 public:
  JitTask(const std::string& kind, const Document& request) {
    // Starting a thread would double the time of a hit.
    if (kind == "build") library_ = jit::find_library(build_request_of(request));
    result_ = std::async(library_ ? std::launch::deferred : std::launch::async,
                         [=, this] { return perform(kind, request); });
  }
  ~JitTask() { progress_.cancel(); }  // result_, which is destroyed first, waits for the thread

  Document poll(int milliseconds) {
    const auto status = result_.wait_for(std::chrono::milliseconds(milliseconds));
    const jit::Progress::State state = progress_.state();
    Document report = {{"done", state.done},
                       {"total", state.total},
                       {"activity", state.activity},
                       {"reason", state.reason}};
    try {
      if (status != std::future_status::timeout) report["result"] = result_.get();
    } catch (const jit::Interrupted& error) {
      report["interrupted"] = error.what();
    }
    return report;
  }

  Document finish_tree(const char* failure) {
    if (failure == nullptr) {
      tree_.value().publish();
    } else if (!tree_.value().retry_elsewhere(failure)) {
      return nullptr;
    }
    return tree_state();
  }

 private:
  Document perform(const std::string& kind, const Document& request) {
    if (kind == "build") {
      if (!library_) library_ = jit::build_library(build_request_of(request), progress_);
      return library_->path.string();
    }
    if (kind == "tree") {
      tree_.emplace(root_of(request), request.at("kind"), request.at("name"), request.at("fields"),
                    progress_);
      return tree_state();
    }
    if (kind != "run") fail("unknown task '{}'", kind);
    const jit::Notes variables = request.at("variables");
    progress_.update([&](auto& state) { state.activity = request.at("activity"); });
    const jit::Outcome outcome =
        jit::run({request.at("words"), {variables.begin(), variables.end()}}, progress_);
    return {{"failure", outcome.failure}, {"output", outcome.output}};
  }

  Document tree_state() const {
    if (const auto path = tree_->path()) return {{"path", path->string()}};
    return {{"draft", tree_->draft().files().string()}};
  }

  jit::Progress progress_;
  std::optional<jit::Library> library_;
  std::optional<jit::Tree> tree_;
  std::future<Document> result_;
};

}  // namespace bitkiln::api

using namespace bitkiln;
using namespace bitkiln::api;

bitkiln_status bitkiln_build(const char* name, const char* const* sources,
                             const char* const* cflags, const char* const* cuda_cflags,
                             const char* const* include_paths, const char* const* ldflags,
                             const char** path) {
  return guard([&] {
    required(path, "path");
    jit::BuildRequest request;
    request.name = required_text(name, "name");
    request.sources = paths_of(words_of(sources));
    request.cflags = words_of(cflags);
    request.cuda_cflags = words_of(cuda_cflags);
    request.include_paths = paths_of(words_of(include_paths));
    request.ldflags = words_of(ldflags);
    request.gpus = gpus_from_driver(request.sources);
    jit::Progress progress;
    const jit::Library library = jit::build_library(request, progress);

    static std::mutex mutex;
    static std::map<std::string, jit::Library> in_use;
    const std::lock_guard lock(mutex);
    in_use[library.path] = library;
    return_text(library.path, path);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_ask(const char* question, const char* request,
                                                       const char** result) {
  return guard([&] { return_json(answer(question, Document::parse(request)), result); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_start(const char* kind, const char* request,
                                                         JitTask** task) {
  return guard([&] { *task = new JitTask(kind, Document::parse(request)); });
}

// Not to be called again once it has failed or given a result.
BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_poll(JitTask* task, int32_t milliseconds,
                                                        const char** report) {
  return guard([&] { return_json(task->poll(milliseconds), report); });
}

// Publishes the tree's draft or, given why filling it failed, may offer another.
BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_finish_tree(JitTask* task, const char* failure,
                                                               const char** state) {
  return guard([&] { return_json(task->finish_tree(failure), state); });
}

// Stops the task's processes and waits for them.
BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_free(JitTask* task) {
  return guard([&] { delete task; });
}
