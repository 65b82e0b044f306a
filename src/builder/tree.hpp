#pragma once

#include "builder/request.hpp"
#include "jit/store.hpp"

namespace bitkiln::jit {

// A directory that the caller makes by its own means, once: an unpacked archive, generated sources.
class Tree {
 public:
  // Finds the tree that `fields` describe, or else takes the turn to make it.
  Tree(const fs::path& cache_root, const std::string& kind, const std::string& label,
       const Words& fields, Progress& progress);

  // The finished tree, which lasts as long as this object, or nothing if it is yet to be made.
  std::optional<fs::path> path() const;

  // Where to make it.
  const Draft& draft() const { return draft_.value(); }

  // After a failure: starts again in the temporary store, and says so, if the cache was full.
  bool retry_elsewhere(std::string_view failure);

  void publish();

 private:
  Store store_;
  Key key_;
  std::optional<FileLock> turn_;
  std::optional<Draft> draft_;
  std::optional<Entry> entry_;
};

}  // namespace bitkiln::jit
