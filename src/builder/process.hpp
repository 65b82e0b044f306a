#pragma once

#include <map>
#include <string>

#include "builder/request.hpp"

namespace bitkiln::jit {

struct Command {
  Words words;  // the first is the program's path; no shell sees them
  std::map<std::string, std::optional<std::string>> variables;  // to set, or else to unset
};

struct Outcome {
  std::string failure;  // "exited with status 1", "was killed by signal 9"; empty for success
  std::string output;   // both streams
};

// Runs a command to its end. Whatever it started is killed when it ends, is cancelled or exceeds
// BITKILN_BUILD_TIMEOUT, and also when this process dies. Throws if it cannot be started.
Outcome run(const Command& command, const Progress& progress);

// BITKILN_BUILD_TIMEOUT, or an hour.
double command_timeout_seconds();

}  // namespace bitkiln::jit
