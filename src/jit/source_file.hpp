#pragma once

#include <string_view>

namespace bitkiln::jit {

struct SourceFile {
  std::string_view name;  // as an #include spells it
  std::string_view text;
};

}  // namespace bitkiln::jit
