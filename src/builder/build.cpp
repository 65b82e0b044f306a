#include "builder/build.hpp"

#include <algorithm>
#include <map>

#include "builder/includes.hpp"
#include "builder/jobs.hpp"
#include "builder/steps.hpp"
#include "builder/waiting.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr int kAttempts = 3;  // at sources that change under the compiler
constexpr std::string_view kRecipeNote = "recipe ";

// g++ peaks near 2 GB on <torch/extension.h>.
constexpr int64_t kBytesPerTorchJob = int64_t{5} << 29;
constexpr int64_t kBytesPerPlainJob = int64_t{1} << 30;

using Jobs = std::vector<std::function<void()>>;

void check_stable_abi(const Plan& plan) {
  Words offenders;
  for (const Unit& unit : plan.units) {
    append(offenders, unstable_torch_headers(unit.source, unit.language->flags.search_path()));
  }
  if (offenders.empty()) return;
  fail("{} targets torch's stable ABI but includes <{}>, which is outside it", plan.request.name,
       *std::min_element(offenders.begin(), offenders.end()));
}

// How the request differs from that of an earlier library.
std::optional<std::string> first_difference(const Notes& recipe, const Notes& earlier) {
  Notes before;
  for (const auto& [note, value] : earlier) {
    if (note.starts_with(kRecipeNote)) before[note.substr(kRecipeNote.size())] = value;
  }
  for (const auto& [part, value] : recipe) {
    const auto old = before.find(part);
    if (old == before.end()) return text("{} is new", part);
    if (old->second == value) continue;
    if (part.starts_with("source ")) return text("{} changed", part);
    return text("{} changed from '{}' to '{}'", part, old->second, value);
  }
  for (const auto& [part, value] : before) {
    if (!recipe.contains(part)) return text("{} is gone", part);
  }
  return std::nullopt;
}

// Nothing if no library of this name is in the cache.
std::optional<std::string> what_changed(Plan& plan) {
  for (const Listed& entry : plan.store.list()) {
    if (entry.kind != plan.key.kind || !entry.manifest || entry.manifest->label != plan.key.label) {
      continue;
    }
    const Notes& notes = entry.manifest->notes;
    if (auto difference = first_difference(plan.recipe, notes)) return difference;
    return plan.inputs->first_change(notes, plan.anchors).value_or("its entry is damaged");
  }
  return std::nullopt;
}

// The work after a miss, by the holder of the library's lock.
class Build {
 public:
  Build(Plan& plan, Progress& progress, bool is_rebuild)
      : plan_(plan),
        progress_(progress),
        steps_(plan, progress),
        is_rebuild_(is_rebuild),
        job_limit_(
            job_limit(plan.request.host.headers.empty() ? kBytesPerPlainJob : kBytesPerTorchJob)),
        objects_(plan.units.size()) {}

  Entry run() {
    if (plan_.request.rebuild) discard(plan_.key);
    std::map<Words, Group> groups = missing_units();
    Jobs first;
    Jobs compiles;
    Jobs spare;
    for (auto& [headers, group] : groups) {
      for (const size_t index : group.missing) {
        compiles.emplace_back([this, index, &precompiled = group.precompiled] {
          compile(index, precompiled ? &*precompiled : nullptr);
        });
      }
    }
    for (auto& [headers, group] : groups) schedule(headers, group, compiles.size(), first, spare);
    compiles.insert(compiles.end(), spare.begin(), spare.end());
    progress_.update([&](auto& state) {
      state.done = 0;
      state.total = static_cast<int>(first.size() + compiles.size() + 1);
    });
    run_jobs(first, job_limit_);
    run_jobs(compiles, job_limit_);
    return step(plan_.key, "linking " + plan_.request.name, [&](const Draft& draft) {
      Notes notes = steps_.link(objects_, draft);
      for (const auto& [part, value] : plan_.recipe) notes[std::string(kRecipeNote) + part] = value;
      notes[kOwnerNote] = plan_.request.name;
      return notes;
    });
  }

 private:
  // The units that begin with the same heavy headers.
  struct Group {
    std::vector<size_t> missing;
    std::optional<Entry> precompiled;
  };

  void discard(const Key& key) const {
    for (const Listed& entry : plan_.store.list(key)) {
      log(text("rebuilding, so removing {}", entry.directory.string()));
      Store::remove(entry);
    }
  }

  std::optional<Entry> find(const Key& key, const Anchors& anchors) const {
    if (!plan_.request.rebuild) return plan_.find(key, anchors);
    discard(key);
    return std::nullopt;
  }

  std::map<Words, Group> missing_units() {
    std::map<Words, Group> groups;
    for (size_t i = 0; i < plan_.units.size(); ++i) {
      const Unit& unit = plan_.units[i];
      Group& group =
          groups[unit.language->cuda || !steps_.can_precompile()
                     ? Words()
                     : precompilable_headers(unit.source, unit.language->flags.search_path())];
      if (auto object = find(unit.key, unit.anchors)) {
        objects_[i] = std::move(*object);
      } else {
        group.missing.push_back(i);
      }
    }
    return groups;
  }

  // Precompiling takes one to two times as long as a plain compile, and saves up to three quarters
  // of each. That pays at once if the group's compiles do not all fit side by side. Otherwise it
  // only serves the next edit, so it waits until edits have begun.
  void schedule(const Words& headers, Group& group, size_t compiles, Jobs& first, Jobs& spare) {
    if (headers.empty() || group.missing.empty()) return;
    Words fields = headers;
    for (const HeaderSet& set : plan_.inputs->header_sets()) {
      fields.insert(fields.end(), set.directories.begin(), set.directories.end());
    }
    const Key key = plan_.key_for("precompiled", join(headers, ", "), *plan_.cxx, fields);
    const auto limit = static_cast<size_t>(job_limit_);
    if (auto found = find(key, plan_.cxx->flags.anchors())) {
      group.precompiled = if_usable(std::move(*found));
    } else if (group.missing.size() > limit || (is_rebuild_ && compiles + spare.size() >= limit)) {
      first.emplace_back([=, this, &group] { group.precompiled = precompile(key, headers); });
    } else if (is_rebuild_) {
      spare.emplace_back([=, this] { precompile(key, headers); });
    }
  }

  // A file of the user's that stands in for a library's header would be read from its old place.
  static std::optional<Entry> if_usable(Entry precompiled) {
    if (reads_user_files(precompiled.manifest.notes)) return std::nullopt;
    return precompiled;
  }

  std::optional<Entry> precompile(const Key& key, const Words& headers) {
    try {
      return if_usable(
          obtain(key, plan_.cxx->flags.anchors(), "precompiling " + key.label,
                 [&](const Draft& draft) { return steps_.precompile(headers, draft); }));
    } catch (const Interrupted&) {
      throw;
    } catch (const Error& error) {
      log(error.what());  // if the headers are at fault, the compiles will say so
      count_step();
      return std::nullopt;
    }
  }

  void compile(size_t index, const Entry* precompiled) {
    const Unit& unit = plan_.units[index];
    objects_[index] =
        obtain(unit.key, unit.anchors, "compiling " + unit.source.filename().string(),
               [&](const Draft& draft) { return steps_.compile(unit, precompiled, draft); });
  }

  // Another library's build may be making the same thing.
  Entry obtain(const Key& key, const Anchors& anchors, const std::string& activity,
               const Store::Produce& produce) {
    const FileLock turn = wait_for_turn(plan_.store, key, progress_);
    auto found = plan_.request.rebuild ? std::nullopt : plan_.find(key, anchors);
    if (!found) return step(key, activity, produce);
    count_step();
    return std::move(*found);
  }

  Entry step(const Key& key, const std::string& activity, const Store::Produce& produce) {
    log(activity);
    progress_.update([&](auto& state) { state.activity = activity; });
    Entry entry = plan_.store.make(key, produce);
    count_step();
    return entry;
  }

  void count_step() {
    progress_.update([](auto& state) { ++state.done; });
  }

  Plan& plan_;
  Progress& progress_;
  Steps steps_;
  bool is_rebuild_;
  int job_limit_;
  std::vector<Entry> objects_;
};

std::optional<Entry> find_cached(Plan& plan) {
  auto entry = plan.request.rebuild ? std::nullopt : plan.find(plan.key, plan.anchors);
  if (entry) log(text("cache hit: {}", plan.request.name));
  return entry;
}

Entry find_or_build(const BuildRequest& request, Progress& progress) {
  Plan plan(request);
  if (auto entry = find_cached(plan)) return std::move(*entry);
  check_miss_allowed(plan.key, plan.store.root());
  if (request.host.stable_abi_only) check_stable_abi(plan);

  const FileLock turn = wait_for_turn(plan.store, plan.key, progress);
  if (auto entry = find_cached(plan)) return std::move(*entry);
  const std::optional<std::string> change = request.rebuild ? std::nullopt : what_changed(plan);
  const std::string reason =
      change.value_or(request.rebuild ? "a rebuild was asked for" : "it is not in the cache");
  (request.verbose ? warn : log)(text("building {}: {}", request.name, reason));
  progress.update([&](auto& state) { state.reason = reason; });
  return Build(plan, progress, change.has_value()).run();
}

}  // namespace

std::optional<Library> find_library(const BuildRequest& request) {
  Plan plan(request);
  std::optional<Entry> entry = find_cached(plan);
  if (!entry) return std::nullopt;
  return Library{library_file(entry->files(), request.name), std::move(*entry)};
}

Library build_library(const BuildRequest& request, Progress& progress) {
  for (int attempt = 1;; ++attempt) {
    try {
      Entry entry = find_or_build(request, progress);
      return {library_file(entry.files(), request.name), std::move(entry)};
    } catch (const InputChanged& error) {
      if (attempt == kAttempts) throw;
      log(error.what());
    }
  }
}

fs::path library_directory(const BuildRequest& request) {
  Plan plan(request);
  const std::optional<Entry> entry = plan.find(plan.key, plan.anchors);
  return entry ? entry->files() : plan.store.directory_of(plan.key);
}

std::vector<fs::path> forget_library(const Store& store, const std::string& name) {
  std::vector<fs::path> removed;
  for (const Listed& entry : store.list()) {
    if (!entry.manifest) continue;
    const auto owner = entry.manifest->notes.find(kOwnerNote);
    if (owner != entry.manifest->notes.end() && owner->second == name && Store::remove(entry)) {
      removed.push_back(entry.directory);
    }
  }
  return removed;
}

}  // namespace bitkiln::jit
