#include "builder/tree.hpp"

#include "builder/waiting.hpp"

namespace bitkiln::jit {

Tree::Tree(const fs::path& cache_root, const std::string& kind, const std::string& label,
           const Words& fields, Progress& progress)
    : store_(cache_root), key_{kind, digest_fields({fields.begin(), fields.end()}), label} {
  const auto find = [&] { return store_.find(key_, [](const Notes&) { return true; }); };
  if ((entry_ = find())) return;
  check_miss_allowed(key_, store_.root());
  FileLock turn = wait_for_turn(store_, key_, progress);
  if ((entry_ = find())) return;
  turn_.emplace(std::move(turn));
  draft_.emplace(store_.draft());
}

std::optional<fs::path> Tree::path() const {
  if (!entry_) return std::nullopt;
  return entry_->files();
}

bool Tree::retry_elsewhere(std::string_view failure) {
  std::optional<Draft> elsewhere = store_.draft_elsewhere(draft(), key_, failure);
  if (elsewhere) draft_.emplace(std::move(*elsewhere));
  return elsewhere.has_value();
}

void Tree::publish() {
  entry_ = store_.publish(std::move(draft_.value()), key_, {});
  draft_.reset();
  turn_.reset();
}

}  // namespace bitkiln::jit
