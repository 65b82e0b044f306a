#pragma once

#include <map>

#include "builder/request.hpp"

namespace bitkiln::jit {

// nvcc pastes its arguments into shell commands, where quotes, commas and `$` in a path are not
// text. This gives such a directory another name for as long as it lives: /proc/<pid>/fd/<n>.
class PlainPaths {
 public:
  static bool is_plain(std::string_view word);

  // A file's own name is kept as it is.
  std::string spell(const fs::path& path);

  // Puts the real names back into a path or a compiler's message.
  std::string restore(std::string spelt) const;

 private:
  struct Alias {
    Descriptor directory;
    std::string name;
  };

  std::map<fs::path, Alias> aliases_;
};

}  // namespace bitkiln::jit
