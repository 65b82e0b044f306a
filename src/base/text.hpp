#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace bitkiln {

std::string text_from_arguments(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format, with fmt's formatting code compiled once instead of in every file.
template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return text_from_arguments(pattern, fmt::make_format_args(args...));
}

// The variable's value, or an empty string if it is unset.
std::string environment(const char* name);

// Writes one line to stderr if BITKILN_LOG is on.
void log(std::string_view line);

// Writes one line to stderr.
void warn(std::string_view line);

}  // namespace bitkiln
