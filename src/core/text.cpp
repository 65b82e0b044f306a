#include "core/text.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

namespace bitkiln {

std::string text_from_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void log(std::string_view line) {
  const std::string setting = environment("BITKILN_LOG");
  if (!setting.empty() && setting != "0") warn(line);
}

void warn(std::string_view line) { std::fputs(text("bitkiln: {}\n", line).c_str(), stderr); }

}  // namespace bitkiln
