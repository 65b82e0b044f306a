#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "builder/request.hpp"

// What Python asks of the builder and the cache. Requests and answers are JSON.
namespace bitkiln::jit {

// For a request to build these sources that brings no list of its own.
using FindGpus = Gpus (*)(const std::vector<fs::path>& sources);

std::string answer_in_json(const std::string& question, std::string_view request,
                           FindGpus find_gpus);

// Long work on a thread of its own, so that Python stays free to draw progress and to take Ctrl-C.
// It keeps what it made from being deleted.
class JsonTask {
 public:
  virtual ~JsonTask() = default;

  virtual std::string poll(int milliseconds) = 0;
  virtual std::string finish_tree(const char* failure) = 0;
};

std::unique_ptr<JsonTask> start_task(const std::string& kind, std::string_view request,
                                     FindGpus find_gpus);

}  // namespace bitkiln::jit
