// For Python, which finds and downloads a model's files before the library sees them.

#include "api/boundary.hpp"
#include "formats/config/names.hpp"

using namespace bitkiln;
using namespace bitkiln::api;

// One to a line.
BITKILN_PRIVATE bitkiln_status bitkiln_private_config_files(const char** names) {
  return guard([&] {
    std::string lines;
    for (const char* name : kQuantizersConfigFiles) lines += text("{}\n", name);
    return_text(lines + kModelOptConfigFile, names);
  });
}

BITKILN_PRIVATE bitkiln_status bitkiln_private_is_known_method(const char* name, int32_t* known) {
  return guard([&] { *known = is_known_method(name) ? 1 : 0; });
}
