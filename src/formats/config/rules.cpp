#include "formats/config/rules.hpp"

#include <algorithm>
#include <cctype>

#include "base/error.hpp"
#include "weight/weight.hpp"

namespace bitkiln {
namespace {

constexpr size_t kMaxPatterns = 65536;
constexpr size_t kMaxCompiledBytes = 32'000'000;
// A step takes up to about 10 ns, so these are a fraction of a second and a few seconds.
constexpr int64_t kMaxModuleSteps = 20'000'000;
constexpr int64_t kMaxTotalSteps = 250'000'000;
constexpr int64_t kSignaturesPerStep = 16;

const Json* first_of(const Json& object, Keys keys) {
  for (const std::string_view key : keys) {
    if (const Json* value = object.find(key)) return value;
  }
  return nullptr;
}

[[noreturn]] void refuse_value(const Json& value, std::string_view expected) {
  fail<FormatError>("{} is {}; expected {}", value.key, value.describe(), expected);
}

}  // namespace

void ConfigRules::add_pattern(std::string_view source, const Shared& settings) {
  const Pattern pattern(source);
  if (settings) {
    patterns.emplace_back(pattern, settings);
  } else {
    skipped_patterns.push_back(pattern);
  }
  compiled_bytes_ += pattern.compiled_bytes();
  if (skipped_patterns.size() + patterns.size() > kMaxPatterns ||
      compiled_bytes_ > kMaxCompiledBytes) {
    fail<FormatError>("its patterns are above the limits of {} in number and {} bytes compiled",
                      kMaxPatterns, kMaxCompiledBytes);
  }
}

const Settings* ConfigRules::find(std::string_view module) const {
  const int64_t limit = std::min(steps_ + kMaxModuleSteps, kMaxTotalSteps);
  const Signature signature = signature_of(module);
  const auto check_limit = [&] {
    if (steps_ <= limit) return;
    fail<FormatError>(
        "the config's {} patterns take too much work: at {}, they pass the limit of {} steps for "
        "{}",
        skipped_patterns.size() + patterns.size(), abridged(module),
        limit == kMaxTotalSteps ? kMaxTotalSteps : kMaxModuleSteps,
        limit == kMaxTotalSteps ? "all modules" : "one module");
  };
  const auto matches = [&](const Pattern& pattern) {
    if (!pattern.may_match(signature)) return false;
    check_limit();
    return pattern.matches(module, steps_);
  };
  if (skipped_names.contains(module)) return nullptr;
  steps_ += (std::ssize(skipped_patterns) + std::ssize(patterns)) / kSignaturesPerStep;
  check_limit();
  if (std::ranges::any_of(skipped_patterns, matches)) return nullptr;
  if (const auto named = names.find(module); named != names.end()) return named->second.get();
  for (const auto& [pattern, settings] : patterns) {
    if (matches(pattern)) return settings.get();
  }
  return &otherwise;
}

Settings ConfigRules::settings_of(std::string_view module) const {
  const std::scoped_lock lock(mutex_);
  const auto known = found_.find(module);
  const Settings* found = known == found_.end() ? find(module) : known->second;
  if (!skipped_patterns.empty() || !patterns.empty()) found_.emplace(module, found);
  if (found != nullptr) return *found;
  Settings settings = otherwise;
  settings.skipped = true;
  return settings;
}

std::optional<std::string> word_at(const Json& object, Keys keys) {
  const Json* value = first_of(object, keys);
  if (value == nullptr) return std::nullopt;
  if (value->is(Json::Kind::kArray) || value->is(Json::Kind::kObject))
    refuse_value(*value, "a name");
  return lower_case(abridged(value->scalar));
}

std::optional<bool> flag_at(const Json& object, Keys keys) {
  const Json* value = first_of(object, keys);
  if (value == nullptr) return std::nullopt;
  if (!value->truth()) refuse_value(*value, "true or false");
  return value->truth();
}

std::optional<int> bits_at(const Json& object, Keys keys) {
  const Json* value = first_of(object, keys);
  if (value == nullptr) return std::nullopt;
  const int64_t bits = value->integer().value_or(0);
  if (bits < 1 || bits > 8) refuse_value(*value, "a whole number from 1 to 8");
  return static_cast<int>(bits);
}

std::optional<int64_t> group_size_at(const Json& object, Keys keys) {
  const Json* value = first_of(object, keys);
  if (value == nullptr) return std::nullopt;
  const int64_t size = value->integer().value_or(0);
  if (size < 1 && size != -1) refuse_value(*value, "a positive whole number, or -1");
  return size;
}

std::vector<std::string_view> names_at(const Json& object, std::string_view key) {
  std::vector<std::string_view> names;
  const Json* list = object.find(key);
  if (list == nullptr) return names;
  if (list->is(Json::Kind::kString)) names.emplace_back(list->scalar);
  for (const Json& item : list->items) names.emplace_back(item.scalar);
  return names;
}

void read_block_size(const Json& object, std::string_view key, Settings& settings) {
  const Json* value = object.find(key);
  if (value == nullptr) return;
  std::vector<Json> sides = value->items;
  // Older compressed-tensors files have "128x128".
  if (const size_t times = value->scalar.find('x'); times != std::string::npos) {
    sides = {Json::string(value->scalar.substr(0, times)),
             Json::string(value->scalar.substr(times + 1))};
  }
  const auto side = [&](size_t axis) {
    const int64_t size = sides.size() == 2 ? sides[axis].integer().value_or(0) : 0;
    if (size < 1 || size > kMaxFeatures) refuse_value(*value, "two positive sizes");
    return size;
  };
  settings.block_channels = side(0);
  settings.block_columns = side(1);
}

std::string escaped(std::string_view name) {
  std::string pattern;
  for (const char letter : name) {
    if (letter != '_' && std::ispunct(static_cast<unsigned char>(letter)) != 0) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

bool is_one_of(std::string_view word, Keys words) {
  return std::ranges::find(words, word) != words.end();
}

}  // namespace bitkiln
