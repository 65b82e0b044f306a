#include "formats/json.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include <utility>

#include "base/error.hpp"

namespace bitkiln {
namespace {

using Kind = Json::Kind;

constexpr char lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

bool is_named(const Json& member, std::string_view name) {
  return std::ranges::equal(member.key, name, {}, lower);
}

std::string in_quotes(const std::string& content) {
  return nlohmann::json(content).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// Python writes these words for floats that JSON cannot hold, and real model configs have them.
// Each becomes a number that parse_json_object() turns back.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kNonFinite{
    {{"NaN", "0.0e-001"}, {"Infinity", "0.0e-002"}, {"-Infinity", "0.0e-003"}}};

std::string with_finite_numbers(std::string_view json) {
  std::string result;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const auto* word = std::ranges::find_if(kNonFinite, [&](const auto& entry) {
      return !in_string && json.substr(i).starts_with(entry.first);
    });
    if (word != kNonFinite.end()) {
      result += word->second;
      i += word->first.size() - 1;
      continue;
    }
    result += json[i];
    if (json[i] == '"') in_string = !in_string;
    if (json[i] == '\\' && i + 1 < json.size()) result += json[++i];
  }
  return result;
}

// nlohmann's SAX interface.
class TreeBuilder {
 public:
  TreeBuilder(std::string_view source, std::string_view within,
              const std::function<void(const Json&)>* visit)
      : source_(source), within_(within), visit_(visit) {}

  Json build(std::string_view json) {
    nlohmann::json::sax_parse(json, this);
    return std::move(root_);
  }

  bool null() { return scalar(Kind::kNull, {}); }
  bool boolean(bool value) { return scalar(Kind::kBool, value ? "true" : "false"); }
  bool number_integer(int64_t value) { return scalar(Kind::kNumber, std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return scalar(Kind::kNumber, std::to_string(value)); }
  bool number_float(double /*value*/, std::string written) {
    // The lexer puts the locale's decimal point in.
    std::ranges::replace(written, ',', '.');
    for (const auto& [word, stand_in] : kNonFinite) {
      if (written == stand_in) written = word;
    }
    return scalar(Kind::kNumber, std::move(written));
  }
  bool string(const std::string& content) { return scalar(Kind::kString, content); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool key(const std::string& name) {
    key_ = name;
    return true;
  }
  bool start_object(size_t /*size*/) { return open(Kind::kObject); }
  bool start_array(size_t /*size*/) { return open(Kind::kArray); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) {
    std::string_view cause = error.what();
    cause = cause.substr(cause.find("] ") + 2);
    fail<FormatError>("{} is not valid JSON: {}", source_,
                      abridged(cause.substr(0, cause.find("; last read"))));
  }

 private:
  bool scalar(Kind kind, std::string written) {
    open(kind);
    open_.back().scalar = std::move(written);
    return close();
  }

  bool open(Kind kind) {
    if (open_.empty() && kind != Kind::kObject) {
      fail<FormatError>("{} is not a JSON object", source_);
    }
    if (open_.size() > kMaxJsonDepth) {
      fail<FormatError>("{} is nested more than {} levels deep", source_, kMaxJsonDepth);
    }
    if (++values_ > kMaxJsonValues) {
      fail<FormatError>("{} has more than {} values", source_, kMaxJsonValues);
    }
    if (streams_next_value()) values_before_member_ = values_ - 1;
    open_.push_back({kind, std::exchange(key_, {}), {}, {}});
    return true;
  }

  bool close() {
    Json value = std::move(open_.back());
    open_.pop_back();
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (streams_next_value()) {
      (*visit_)(value);
      values_ = values_before_member_;
    } else {
      open_.back().items.push_back(std::move(value));
    }
    return true;
  }

  bool streams_next_value() const {
    if (visit_ == nullptr) return false;
    if (within_.empty()) return open_.size() == 1;
    return open_.size() == 2 && open_.back().is(Kind::kObject) && is_named(open_.back(), within_);
  }

  std::string_view source_;
  std::string_view within_;
  const std::function<void(const Json&)>* visit_;
  std::vector<Json> open_;
  std::string key_;
  int64_t values_ = 0;
  int64_t values_before_member_ = 0;
  Json root_;
};

}  // namespace

const Json* Json::find(std::string_view name) const {
  for (auto member = items.rbegin(); member != items.rend(); ++member) {
    if (is_named(*member, name) && !member->is(Kind::kNull)) return &*member;
  }
  return nullptr;
}

void Json::add(std::string name, Json value) {
  value.key = std::move(name);
  items.push_back(std::move(value));
}

void Json::erase(std::string_view name) {
  std::erase_if(items, [&](const Json& member) { return is_named(member, name); });
}

std::optional<int64_t> Json::integer() const {
  if (!is(Kind::kNumber) && !is(Kind::kString)) return std::nullopt;
  double value = 0;
  const char* end = scalar.data() + scalar.size();
  const auto [stop, error] = std::from_chars(scalar.data(), end, value);
  const bool exact = std::fabs(value) < 0x1p53 && value == std::trunc(value);
  if (error != std::errc{} || stop != end || !exact) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::optional<bool> Json::truth() const {
  const std::string word = lower_case(scalar);
  if (word == "true" || integer() == 1) return true;
  if (word == "false" || integer() == 0) return false;
  return std::nullopt;
}

// NOLINTNEXTLINE(misc-no-recursion): at most kMaxJsonDepth deep
Json Json::real(float value) {
  std::string digits = text("{}", value);
  if (!std::isfinite(value)) return string(digits);
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  return {Kind::kNumber, {}, digits, {}};
}

std::optional<double> Json::real() const {
  double value = 0;
  const char* end = scalar.data() + scalar.size();
  const auto [last, error] = std::from_chars(scalar.data(), end, value);
  if (!is(Kind::kNumber) || error != std::errc{} || last != end || !std::isfinite(value)) return {};
  return value;
}

std::string Json::dump() const {
  if (is(Kind::kNull)) return "null";
  if (is(Kind::kString)) return in_quotes(scalar);
  if (is(Kind::kBool) || is(Kind::kNumber)) return scalar;
  std::string list;
  for (const Json& item : items) {
    if (!list.empty()) list += ", ";
    if (is(Kind::kObject)) list += in_quotes(item.key) + ": ";
    list += item.dump();
  }
  return is(Kind::kObject) ? "{" + list + "}" : "[" + list + "]";
}

std::string Json::describe() const { return abridged(dump()); }

Json parse_json_object(std::string_view json, std::string_view source) {
  return TreeBuilder(source, {}, nullptr).build(with_finite_numbers(json));
}

void for_each_json_member(std::string_view json, std::string_view source, std::string_view within,
                          const std::function<void(const Json&)>& visit) {
  TreeBuilder(source, within, &visit).build(json);
}

std::string lower_case(std::string_view words) {
  std::string result(words);
  std::ranges::transform(result, result.begin(), lower);
  return result;
}

std::string abridged(std::string_view words) {
  size_t length = 200;
  if (words.size() <= length) return std::string(words);
  while (length > 0 && (words[length] & 0xC0) == 0x80) --length;
  return std::string(words.substr(0, length)) + "...";
}

}  // namespace bitkiln
