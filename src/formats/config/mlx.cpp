#include <memory>

#include "base/error.hpp"
#include "formats/config/rules.hpp"

namespace bitkiln {
namespace {

// A module's own settings fall back on MLX's defaults, and not on those of the checkpoint.
Settings settings_of(const Json& object, Settings settings) {
  settings.format = word_at(object, {"mode"}).value_or("affine");
  const std::string& mode = settings.format;
  if (!is_one_of(mode, {"affine", "mxfp4", "mxfp8", "nvfp4"})) {
    fail<FormatError>("MLX's mode \"{}\" is not supported; expected affine, mxfp4, mxfp8 or nvfp4",
                      mode);
  }
  settings.bits = bits_at(object, {"bits"}).value_or(mode == "mxfp8" ? 8 : 4);
  const int64_t usual_group = mode == "affine" ? 64 : mode == "nvfp4" ? 16 : 32;
  settings.group_size = group_size_at(object, {"group_size"}).value_or(usual_group);
  return settings;
}

}  // namespace

void parse_mlx(const Json& config, ConfigRules& rules) {
  rules.otherwise = settings_of(config, rules.otherwise);
  for (const Json& module : config.items) {
    if (!module.is(Json::Kind::kObject)) continue;
    const auto settings = std::make_shared<const Settings>(settings_of(module, rules.otherwise));
    const std::string& name = module.key;
    if (const size_t at = name.find(kMlxExperts); at == std::string::npos) {
      rules.names[name] = settings;
    } else {
      rules.add_pattern(text(R"({}\.experts\.\d+\.{}$)", escaped(name.substr(0, at)),
                             escaped(name.substr(at + kMlxExperts.size()))),
                        settings);
    }
  }
}

}  // namespace bitkiln
