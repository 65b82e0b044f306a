#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace bitkiln {

constexpr size_t kMaxJsonDepth = 64;
constexpr int64_t kMaxJsonValues = 500'000;  // held at once

// A JSON value that keeps the order of its keys and is built in linear time, which neither of
// nlohmann's two trees does.
struct Json {
  enum class Kind : uint8_t { kNull, kBool, kNumber, kString, kArray, kObject };

  Kind kind = Kind::kNull;
  std::string key;     // if this is a member of an object
  std::string scalar;  // a string's content, or a number or boolean as written
  std::vector<Json> items;

  static Json string(std::string content) { return {Kind::kString, {}, std::move(content), {}}; }
  static Json number(int64_t value) { return {Kind::kNumber, {}, std::to_string(value), {}}; }
  static Json real(float value);  // a string, if it is not finite
  static Json boolean(bool value) { return {Kind::kBool, {}, value ? "true" : "false", {}}; }
  static Json object() { return {Kind::kObject, {}, {}, {}}; }
  static Json array(std::vector<Json> items) { return {Kind::kArray, {}, {}, std::move(items)}; }

  bool is(Kind wanted) const { return kind == wanted; }

  // The last member named `name` (given in lower case) in any case, unless it is null.
  const Json* find(std::string_view name) const;
  void add(std::string name, Json value);
  void erase(std::string_view name);

  // 4, 4.0 and "4" are all 4; true, "True" and 1 are all true.
  std::optional<int64_t> integer() const;
  std::optional<bool> truth() const;
  std::optional<double> real() const;  // of a number that is finite

  std::string dump() const;
  std::string describe() const;  // the dump, cut short for a message
};

// Accepts a byte-order mark, and Python's NaN and Infinity. Every failure is a FormatError that
// begins with `source`.
Json parse_json_object(std::string_view json, std::string_view source);

// Hands over the members of the top-level object, or of its member `within`, one at a time, so that
// memory does not grow with their number.
void for_each_json_member(std::string_view json, std::string_view source, std::string_view within,
                          const std::function<void(const Json&)>& visit);

std::string lower_case(std::string_view words);

// The start of a long UTF-8 text, for a message.
std::string abridged(std::string_view words);

}  // namespace bitkiln
