#include "base/environment.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string>

#include "base/error.hpp"

namespace bitkiln {
namespace {

std::string lower_without_spaces(std::string_view value) {
  std::string plain;
  for (const unsigned char c : value) {
    if (std::isspace(c) == 0) plain += static_cast<char>(std::tolower(c));
  }
  return plain;
}

// Removes a leading number of at least 0 from `value`. Negative if there is none.
double take_number(std::string& value) {
  double number = -1;
  const char* end = std::from_chars(value.data(), value.data() + value.size(), number).ptr;
  value.erase(0, end - value.data());
  return std::isnan(number) ? -1 : number;
}

}  // namespace

bool flag_variable(const char* name, bool otherwise) {
  const std::string value = lower_without_spaces(environment(name));
  const auto is_any = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::find(words, value) != words.end();
  };
  return otherwise ? !is_any({"0", "false", "no", "off", "n"})
                   : is_any({"1", "true", "yes", "on", "y"});
}

double number_variable(const char* name, double otherwise) {
  std::string value = lower_without_spaces(environment(name));
  if (value.empty()) return otherwise;
  const double number = take_number(value);
  if (number < 0 || !value.empty()) {
    fail("{} is '{}'; expected a number of at least 0", name, environment(name));
  }
  return number;
}

int64_t parse_size(std::string_view size, std::string_view origin) {
  std::string unit = lower_without_spaces(size);
  double bytes = take_number(unit);
  const size_t power = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (power != std::string::npos) {
    bytes *= std::pow(1024.0, static_cast<double>(power + 1));
    unit.erase(0, unit.ends_with("ib") && unit.size() == 3 ? 2 : 1);
  }
  if (bytes < 0 || (!unit.empty() && unit != "b")) {
    fail("{} is '{}'; expected a size such as 500M or 10G", origin, size);
  }
  return static_cast<int64_t>(std::min(bytes, 0x1p62));
}

}  // namespace bitkiln
