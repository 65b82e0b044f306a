#include "base/text.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

#include "base/environment.hpp"

namespace bitkiln {

std::string text_from_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void log(std::string_view line) {
  if (flag_variable("BITKILN_LOG")) warn(line);
}

void warn(std::string_view line) { std::fputs(text("bitkiln: {}\n", line).c_str(), stderr); }

}  // namespace bitkiln
