// The builder and the cache.

#include <algorithm>
#include <map>
#include <mutex>

#include "api/boundary.hpp"
#include "builder/build.hpp"
#include "builder/json_requests.hpp"
#include "builder/toolchain.hpp"
#include "cuda/runtime/device.hpp"

namespace bitkiln::api {
namespace {

using jit::Words;
using Paths = std::vector<jit::fs::path>;

Paths paths_of(const Words& words) { return {words.begin(), words.end()}; }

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

Words words_of(const char* const* list) {
  Words words;
  for (; list != nullptr && *list != nullptr; ++list) words.emplace_back(*list);
  return words;
}

}  // namespace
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
  return guard(
      [&] { return_text(jit::answer_in_json(question, request, gpus_from_driver), result); });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_start(const char* kind, const char* request,
                                                         jit::JsonTask** task) {
  return guard([&] { *task = jit::start_task(kind, request, gpus_from_driver).release(); });
}

// Not to be called again once it has failed or given a result.
BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_poll(jit::JsonTask* task, int32_t milliseconds,
                                                        const char** report) {
  return guard([&] { return_text(task->poll(milliseconds), report); });
}

// Publishes the tree's draft or, given why filling it failed, may offer another.
BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_finish_tree(jit::JsonTask* task,
                                                               const char* failure,
                                                               const char** state) {
  return guard([&] { return_text(task->finish_tree(failure), state); });
}

// Stops the task's processes and waits for them.
BITKILN_PRIVATE bitkiln_status bitkiln_private_jit_free(jit::JsonTask* task) {
  return guard([&] { delete task; });
}
