#include "builder/inputs.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "builder/includes.hpp"
#include "builder/toolchain.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

// What people install here changes without the system's version changing.
constexpr std::string_view kLocalHeaders = "/usr/local/include";

// The path as each anchor that leads to it sees it; failing that, the path itself. With several,
// it is unknown which one the compiler took, so all must keep leading to the same contents.
Words places_of(const fs::path& path, const Anchors& anchors) {
  Words places;
  for (const auto& [name, directory] : anchors) {
    if (const auto rest = below(directory.native(), path.native())) {
      places.push_back(text("@{}/{}", name, *rest));
    }
  }
  if (places.empty()) places.push_back(path);
  return places;
}

fs::path path_of(const std::string& place, const Anchors& anchors) {
  if (place == "@") return fs::current_path();
  if (!place.starts_with('@')) return place;
  const size_t slash = std::min(place.find('/'), place.size());
  const auto anchor = anchors.find(place.substr(1, slash - 1));
  if (anchor == anchors.end()) return {};
  return anchor->second.native() + place.substr(slash);
}

const char* existence(const fs::path& path) { return is_present(path) ? "yes" : "no"; }

// Notes whether `name` is in `directory`; if not, by its first missing part, so that one note on
// "ATen" stands for a thousand headers.
void record_existence(fs::path directory, const fs::path& name, const Anchors& anchors,
                      Notes& notes) {
  for (const fs::path& part : name) {
    directory /= part;
    if (!is_present(directory)) break;
  }
  for (const std::string& place : places_of(directory, anchors)) {
    notes["exists " + place] = existence(directory);
  }
}

// The names by which an #include could have reached `path` through one of `directories`.
void add_names(const fs::path& path, const std::vector<fs::path>& directories,
               std::set<std::string>& names) {
  for (const fs::path& directory : directories) {
    if (auto name = below(directory.native(), path.native())) names.insert(std::move(*name));
  }
}

// Under a system directory, and not in a library's own directory there that the user named.
bool is_system_header(const fs::path& path, const std::vector<fs::path>& system_directories,
                      const Anchors& anchors) {
  size_t deepest = 0;
  for (const fs::path& directory : system_directories) {
    if (directory != kLocalHeaders && below(directory.native(), path.native())) {
      deepest = std::max(deepest, directory.native().size());
    }
  }
  return deepest > 0 && std::none_of(anchors.begin(), anchors.end(), [&](const auto& anchor) {
           const std::string& directory = anchor.second.native();
           return directory.size() > deepest && below(directory, path.native());
         });
}

bool was_changed_since(const fs::path& path, std::chrono::system_clock::time_point start) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return true;
  const std::chrono::system_clock::time_point changed(
      std::chrono::seconds(status.st_ctim.tv_sec) +
      std::chrono::nanoseconds(status.st_ctim.tv_nsec));
  // A time in the future comes from a file server's clock, and says nothing.
  return changed > start && changed <= std::chrono::system_clock::now();
}

}  // namespace

Inputs::Inputs(std::vector<HeaderSet> header_sets, Notes compilers)
    : header_sets_(std::move(header_sets)),
      versions_(std::move(compilers)),
      has_compiler_(!versions_.empty()) {
  for (HeaderSet& set : header_sets_) {
    versions_[set.name] = set.version;
    for (fs::path& directory : set.directories) directory = resolved(directory);
  }
}

std::string Inputs::contents(const fs::path& path) {
  const std::lock_guard guard(mutex_);
  const auto [known, is_new] = contents_.try_emplace(path.native());
  if (is_new) known->second = digest_file(path).value_or(kMissing);
  return known->second;
}

Notes Inputs::record(const Reading& reading) {
  std::vector<fs::path> system_directories;
  for (const fs::path& directory : reading.system_directories) {
    system_directories.push_back(resolved(directory));
  }
  Notes notes;
  std::set<std::string> names;
  for (const std::string& file : std::set(reading.files.begin(), reading.files.end())) {
    const fs::path path = resolved_parent(file);
    if (const HeaderSet* set = header_set_of(path, header_sets_)) {
      notes["version " + set->name] = set->version;
      add_names(path, set->directories, names);
    } else if (is_system_header(path, system_directories, reading.anchors)) {
      add_names(path, system_directories, names);
      record_input(path, notes);
    } else {
      if (!file.starts_with('/')) notes["location @"] = fs::current_path();
      record_user_file(fs::absolute(file), reading, notes);
      std::set<std::string> own_names;
      add_names(file, reading.search_path, own_names);
      for (const auto& [anchor, directory] : reading.anchors) {  // the source's directory too
        for (const std::string& name : own_names) {
          record_existence(directory, name, reading.anchors, notes);
        }
      }
    }
  }
  // A file of the same name earlier in the search would be read instead.
  for (const std::string& name : names) {
    for (const fs::path& directory : reading.search_path) {
      record_existence(directory, name, reading.anchors, notes);
    }
  }
  return notes;
}

void Inputs::record_input(const fs::path& path, Notes& notes) {
  // Any other name that begins with "@" is an anchor's.
  notes["input " + (fs::path(".") / path).string()] = contents(path);
  if (was_changed_since(path, start_)) {
    fail<InputChanged>("{} changed during the build", path.string());
  }
}

void Inputs::record_embedded(const fs::path& path, const Reading& reading, Notes& notes) {
  // It was named in full, or found from the working directory, or in one of the search path.
  record_input(path, notes);
  std::set<std::string> names;
  add_names(path, reading.search_path, names);
  for (const std::string& name : names) {
    notes[text("exists ./{}", name)] = existence(name);
    for (const std::string& place : places_of(path, reading.anchors)) {
      notes["file " + place] = contents(path);
    }
    for (const fs::path& directory : reading.search_path) {
      record_existence(directory, name, reading.anchors, notes);
    }
  }
}

void Inputs::record_user_file(const fs::path& path, const Reading& reading, Notes& notes) {
  const std::optional<std::string> source = read_file(path);
  if (!source) fail("the compiler read {}, which cannot be opened", path.string());
  const std::string before = contents(path);
  if (digest(*source) != before || was_changed_since(path, start_)) {
    fail<InputChanged>("{} changed while it was being compiled", path.string());
  }
  for (const std::string& place : places_of(path, reading.anchors)) {
    notes["file " + place] = before;
    if (place.starts_with('@') || below(kLocalHeaders, place)) continue;
    // The way here may lead through any anchor, so from elsewhere it may end at another file.
    for (const auto& [name, directory] : reading.anchors) notes["location @" + name] = directory;
  }
  for (const Include& include : named_headers(*source)) {
    if (include.name.starts_with('/')) {
      notes["file " + include.name] = contents(include.name);
      continue;
    }
    if (include.quoted) record_existence(path.parent_path(), include.name, reading.anchors, notes);
    for (const fs::path& directory : reading.search_path) {
      record_existence(directory, include.name, reading.anchors, notes);
    }
  }
}

std::optional<std::string> Inputs::first_change(const Notes& notes, const Anchors& anchors) {
  for (const auto& [note, noted] : notes) {
    const size_t space = note.find(' ');
    const std::string_view kind(note.data(), std::min(space, note.size()));
    const std::string subject = note.substr(space + 1);
    if (kind == "version") {
      const auto now = versions_.find(subject);
      if (now != versions_.end() && now->second != noted) {
        return text("{} changed from {} to {}", subject, noted, now->second);
      }
      continue;
    }
    const fs::path path = path_of(subject, anchors);
    if (kind == "file" && contents(path) != noted) return text("{} changed", path.string());
    if (kind == "input" && contents(path) != noted &&
        (has_compiler_ || contents(path) != kMissing)) {
      return text("{} changed", path.string());
    }
    if (has_compiler_ && ((kind == "program" && digest_program(path) != noted) ||
                          (kind == "variable" && environment(subject.c_str()) != noted))) {
      return text("{} changed", subject);
    }
    if (kind == "exists" && existence(path) != noted) {
      return text("{} {}", path.string(), noted == "no" ? "appeared" : "is gone");
    }
    if (kind == "location" && path != noted) return text("{} moved to {}", noted, path.string());
  }
  return std::nullopt;
}

void record_absent_rivals(const fs::path& library, const Words& search_path, Notes& notes) {
  for (const std::string& directory : search_path) {
    for (const char* extension : {".a", ".so"}) {
      const fs::path rival =
          fs::path(".") / directory / library.filename().replace_extension(extension);
      if (!is_present(rival)) notes["exists " + rival.string()] = "no";
    }
  }
}

void merge_inputs(const Notes& from, const std::string& old_anchor, const std::string& new_anchor,
                  Notes& to) {
  for (const auto& [note, value] : from) {
    if (!starts_with_any(note, {"file ", "exists ", "location ", "version ", "input ", "program "}))
      continue;
    const size_t subject = note.find(' ') + 1;
    std::string renamed = note;
    if (below("@" + old_anchor, std::string_view(note).substr(subject))) {
      renamed.replace(subject + 1, old_anchor.size(), new_anchor);
    }
    to[renamed] = value;
  }
}

bool reads_user_files(const Notes& notes) {
  return std::any_of(notes.begin(), notes.end(),
                     [](const auto& note) { return note.first.starts_with("file "); });
}

}  // namespace bitkiln::jit
