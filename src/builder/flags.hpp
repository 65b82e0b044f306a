#pragma once

#include <functional>
#include <map>

#include "builder/request.hpp"

namespace bitkiln::jit {

// The user's directories, by names that do not say where they are. What a compile read is recorded
// relative to these, so a checkout can move.
using Anchors = std::map<std::string, fs::path>;

// A compiler's flags, with the paths among them known as such.
class Flags {
 public:
  // `name` begins the names of the anchors. Directories inside `versioned` do not count.
  Flags(const std::string& name, const Words& words, const std::vector<HeaderSet>& versioned);

  Words render(const std::function<std::string(const fs::path&)>& spell) const;

  // All that decides the output, and no location.
  const std::string& fingerprint() const { return fingerprint_; }

  const Anchors& anchors() const { return anchors_; }

  // The user's header directories, in the order of the search.
  const std::vector<fs::path>& search_path() const { return search_path_; }

  bool forces_include() const { return forces_include_; }

  // Whether some flags are passed on unseen, as in "@file" and "-Wp,-Ia". They may force an include
  // or add to the search path too.
  bool has_hidden_flags() const { return has_hidden_flags_; }

 private:
  struct Flag {
    std::string word;
    fs::path path;  // the word's argument, if any
  };

  std::vector<Flag> flags_;
  std::string fingerprint_;
  Anchors anchors_;
  std::vector<fs::path> search_path_;
  bool forces_include_ = false;
  bool has_hidden_flags_ = false;
};

// The linker's flags, with the contents of the files that they name. The libraries that it finds by
// searching are known only after it has run.
std::string link_fingerprint(const Words& ldflags);

// Whether a fingerprint has only the contents of the object or archive that this flag is, so that
// the file may move.
bool counts_by_contents_alone(const std::string& flag);

// The user's directories, in which a new library could hide one that the linker has read.
Words library_search_path(const Words& ldflags);

// The set that has `path` in one of its directories, or null. Compares spellings.
const HeaderSet* header_set_of(const fs::path& path, const std::vector<HeaderSet>& sets);

}  // namespace bitkiln::jit
