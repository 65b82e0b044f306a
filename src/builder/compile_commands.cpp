#include "builder/compile_commands.hpp"

#include <nlohmann/json.hpp>

namespace bitkiln::jit {

std::string compile_commands_json(const std::vector<CompileCommand>& commands) {
  auto database = nlohmann::json::array();
  for (const CompileCommand& command : commands) {
    database.push_back({{"directory", command.source.parent_path().string()},
                        {"file", command.source.string()},
                        {"arguments", command.words}});
  }
  return database.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace bitkiln::jit
