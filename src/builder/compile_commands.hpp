#pragma once

#include "builder/request.hpp"

namespace bitkiln::jit {

struct CompileCommand {
  fs::path source;
  Words words;
};

// A compilation database, for editors and linters.
std::string compile_commands_json(const std::vector<CompileCommand>& commands);

}  // namespace bitkiln::jit
