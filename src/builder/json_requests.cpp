#include "builder/json_requests.hpp"

#include <future>
#include <nlohmann/json.hpp>

#include "base/environment.hpp"
#include "base/error.hpp"
#include "builder/build.hpp"
#include "builder/default_flags.hpp"
#include "builder/process.hpp"
#include "builder/toolchain.hpp"
#include "builder/tree.hpp"

namespace bitkiln::jit {
namespace {

using Document = nlohmann::json;
using Paths = std::vector<fs::path>;

std::string dumped(const Document& value) {
  return value.dump(-1, ' ', false, Document::error_handler_t::replace);
}

Paths paths_of(const Words& words) { return {words.begin(), words.end()}; }

fs::path root_of(const Document& request) {
  const std::string root = request.value("cache_root", "");
  return root.empty() ? default_cache_root() : fs::path(root);
}

Gpus gpus_of(const Document& gpus) {
  return {gpus.at("visible"), gpus.at("highest_supported"), gpus.at("merge_visible")};
}

Host host_of(const Document& json) {
  Host host;
  for (const Document& set : json.value("headers", Document::array())) {
    host.headers.push_back({set.at("name"), set.at("version"), paths_of(set.at("directories"))});
  }
  host.versions = json.value("versions", Notes());
  host.macros = json.value("macros", Words());
  host.libraries = json.value("libraries", Words());
  host.library_directories = paths_of(json.value("library_directories", Words()));
  host.standard = json.value("standard", host.standard);
  host.stable_abi_only = json.value("stable_abi_only", false);
  host.needs_cuda = json.value("needs_cuda", false);
  host.cuda_wheel_headers = paths_of(json.value("cuda_wheel_headers", Words()));
  return host;
}

BuildRequest build_request_of(const Document& json, FindGpus find_gpus) {
  const Paths sources = paths_of(json.at("sources"));
  return {.name = json.at("name"),
          .sources = sources,
          .cflags = json.at("cflags"),
          .cuda_cflags = json.at("cuda_cflags"),
          .include_paths = paths_of(json.at("include_paths")),
          .ldflags = json.at("ldflags"),
          .host = host_of(json.value("host", Document::object())),
          .gpus = json.contains("gpus") ? gpus_of(json["gpus"]) : find_gpus(sources),
          .cache_root = root_of(json),
          .rebuild = json.at("rebuild"),
          .verbose = json.at("verbose")};
}

FlagOptions flag_options_of(const Document& json) {
  FlagOptions options;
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

Document json_of(const std::vector<Listed>& entries) {
  Document list = Document::array();
  for (const Listed& entry : entries) {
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
  const Store store = Store::unchecked(root_of(request));
  const std::string size = request.value("max_size", "");
  const int64_t cap = size.empty() ? Store::size_cap() : parse_size(size, "--max-size");
  Document report = {{"root", store.root().string()}, {"max_bytes", cap}};
  if (action == "verify") report["damaged"] = json_of(store.damaged());
  if (action == "prune") report["removed"] = json_of(store.prune(cap));
  if (action == "clear") report["removed"] = json_of(store.clear());
  report["entries"] = json_of(store.list());
  return report;
}

Document answer(const std::string& question, const Document& request, FindGpus find_gpus) {
  if (question == "flag") return flag_variable(request.get<std::string>().c_str());
  if (question == "cache_root") return root_of(request).string();
  if (question == "cache") return tend_cache(request.at("action"), request);
  if (question == "cache_is_writable") return Store().try_draft().has_value();
  if (question == "compiler") return find_host_compiler().require();
  if (question == "cflags") return default_cflags(flag_options_of(request));
  if (question == "cuda_cflags") return default_cuda_cflags(flag_options_of(request));
  if (question == "arch_flags") return cuda_arch_flags(gpus_of(request));
  if (question == "nvcc_version") return nvcc_version();
  if (question == "directory")
    return library_directory(build_request_of(request, find_gpus)).string();
  Paths paths;
  if (question == "cuda_headers") {
    paths = cuda_header_directories(host_of(request), request.at("required"));
  } else if (question == "forget") {
    paths = forget_library(Store::unchecked(root_of(request)), request.at("name"));
  } else {
    fail("unknown question '{}'", question);
  }
  return Words(paths.begin(), paths.end());
}

class ThreadTask final : public JsonTask {
 public:
  ThreadTask(const std::string& kind, const Document& request, FindGpus find_gpus) {
    // Starting a thread would double the time of a hit.
    if (kind == "build") library_ = find_library(build_request_of(request, find_gpus));
    result_ = std::async(library_ ? std::launch::deferred : std::launch::async,
                         [=, this] { return perform(kind, request, find_gpus); });
  }
  ~ThreadTask() override {
    progress_.cancel();
  }  // result_, which is destroyed first, waits for the thread

  std::string poll(int milliseconds) override {
    const auto status = result_.wait_for(std::chrono::milliseconds(milliseconds));
    const Progress::State state = progress_.state();
    Document report = {{"done", state.done},
                       {"total", state.total},
                       {"activity", state.activity},
                       {"reason", state.reason}};
    try {
      if (status != std::future_status::timeout) report["result"] = result_.get();
    } catch (const Interrupted& error) {
      report["interrupted"] = error.what();
    }
    return dumped(report);
  }

  std::string finish_tree(const char* failure) override {
    if (failure == nullptr) {
      tree_.value().publish();
    } else if (!tree_.value().retry_elsewhere(failure)) {
      return dumped(nullptr);
    }
    return dumped(tree_state());
  }

 private:
  Document perform(const std::string& kind, const Document& request, FindGpus find_gpus) {
    if (kind == "build") {
      if (!library_) library_ = build_library(build_request_of(request, find_gpus), progress_);
      return library_->path.string();
    }
    if (kind == "tree") {
      tree_.emplace(root_of(request), request.at("kind"), request.at("name"), request.at("fields"),
                    progress_);
      return tree_state();
    }
    if (kind != "run") fail("unknown task '{}'", kind);
    const Notes variables = request.at("variables");
    progress_.update([&](auto& state) { state.activity = request.at("activity"); });
    const Outcome outcome =
        run({request.at("words"), {variables.begin(), variables.end()}}, progress_);
    return {{"failure", outcome.failure}, {"output", outcome.output}};
  }

  Document tree_state() const {
    if (const auto path = tree_->path()) return {{"path", path->string()}};
    return {{"draft", tree_->draft().files().string()}};
  }

  Progress progress_;
  std::optional<Library> library_;
  std::optional<Tree> tree_;
  std::future<Document> result_;
};

}  // namespace

std::string answer_in_json(const std::string& question, std::string_view request,
                           FindGpus find_gpus) {
  return dumped(answer(question, Document::parse(request), find_gpus));
}

std::unique_ptr<JsonTask> start_task(const std::string& kind, std::string_view request,
                                     FindGpus find_gpus) {
  return std::make_unique<ThreadTask>(kind, Document::parse(request), find_gpus);
}

}  // namespace bitkiln::jit
