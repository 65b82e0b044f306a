#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/config/config.hpp"
#include "formats/config/pattern.hpp"
#include "formats/json.hpp"

// What every dialect of config is parsed into, and the ways to take values from one.
namespace bitkiln {

struct TransformRule;

// A module takes the settings of the first of these that has it, in the order of the fields.
struct ConfigRules {
  using Shared = std::shared_ptr<const Settings>;

  std::set<std::string, std::less<>> skipped_names;
  std::vector<Pattern> skipped_patterns;
  std::map<std::string, Shared, std::less<>> names;
  std::vector<std::pair<Pattern, Shared>> patterns;
  Settings otherwise;

  bool planar = false;  // every module is gptq_p

  std::vector<std::shared_ptr<const TransformRule>> transforms;
  std::vector<std::string> transform_tensors;  // how their names end

  // Null settings leave the matching modules unquantized.
  void add_pattern(std::string_view source, const Shared& settings);

  // Throws a FormatError once the patterns have taken too much work, over all modules together.
  // Asking again about a module takes none.
  Settings settings_of(std::string_view module) const;

 private:
  const Settings* find(std::string_view module) const;  // null if the module is skipped

  size_t compiled_bytes_ = 0;
  mutable std::mutex mutex_;
  mutable std::map<std::string, const Settings*, std::less<>> found_;
  mutable int64_t steps_ = 0;
};

struct ModuleSet {
  ConfigRules named;  // any other module is skipped
  bool has_every_linear = false;

  bool contains(std::string_view module, bool is_linear) const {
    return (is_linear && has_every_linear) || !named.settings_of(module).skipped;
  }
};

struct TransformRule {
  OnlineTransform transform;
  ModuleSet targets;
  ModuleSet ignored;
};

// Fills in the rules from config_groups and ignore. `rules.otherwise` has the method.
void parse_compressed_tensors(const Json& config, ConfigRules& rules);
void parse_transforms(const Json& config, ConfigRules& rules);
constexpr std::string_view kPatternPrefix = "re:";
// A checkpoint does not record classes, so embeddings are known by their usual names.
constexpr std::string_view kEmbeddings =
    R"((.*\.)?(embed_(tokens|positions|in)\w*|\w*embeddings?|wte|wpe|shared)$)";

void parse_quark(const Json& config, ConfigRules& rules);
// This one also finds the method, which is that of the tool whose layout AutoRound used.
void parse_auto_round(const Json& config, ConfigRules& rules);
// The keys that a rule for some modules may override.
void read_layout(const Json& object, Settings& settings);

// The same from MLX's settings, which have a key for each module that differs.
void parse_mlx(const Json& config, ConfigRules& rules);
constexpr std::string_view kMlxExperts = ".switch_mlp.";  // where it stacks them

// Each takes the first of `keys` that the object has, and refuses a value of the wrong kind.
using Keys = std::initializer_list<std::string_view>;
std::optional<std::string> word_at(const Json& object, Keys keys);  // in lower case
std::optional<bool> flag_at(const Json& object, Keys keys);
std::optional<int> bits_at(const Json& object, Keys keys);
std::optional<int64_t> group_size_at(const Json& object, Keys keys);
std::vector<std::string_view> names_at(const Json& object, std::string_view key);  // one, or a list
void read_block_size(const Json& object, std::string_view key, Settings& settings);

// A pattern that matches this text.
std::string escaped(std::string_view name);

bool is_one_of(std::string_view word, Keys words);

}  // namespace bitkiln
