#include "builder/flags.hpp"

#include <algorithm>
#include <array>

#include "builder/linker_inputs.hpp"
#include "builder/toolchain.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

enum class Takes { kDirectory, kFile, kThreadCount };

struct Option {
  std::string_view name;
  Takes takes;
};

constexpr std::array<Option, 11> kOptions = {{
    {"-I", Takes::kDirectory},
    {"-isystem", Takes::kDirectory},
    {"-iquote", Takes::kDirectory},
    {"-idirafter", Takes::kDirectory},
    {"--include-path", Takes::kDirectory},
    {"--system-include", Takes::kDirectory},
    {"-include", Takes::kFile},
    {"-imacros", Takes::kFile},
    {"--pre-include", Takes::kFile},
    {"--threads", Takes::kThreadCount},
    {"--split-compile", Takes::kThreadCount},
}};

// The option's value if words[index] is that option, joined to it or in the next word, to which
// `index` then moves.
std::optional<std::string> take_value(std::string_view option, const Words& words, size_t& index) {
  const std::string& word = words[index];
  if (word == option) {
    if (index + 1 == words.size()) return std::nullopt;
    return words[++index];
  }
  if (!word.starts_with(option) || word[option.size()] == '-') return std::nullopt;
  return word.substr(option.size() + (word[option.size()] == '=' ? 1 : 0));
}

// The word, with the contents of the files that it names, such as "-specs=file" and
// "-fprofile-use=file", which no tool lists among what it read.
std::string with_named_files(const std::string& word) {
  if (starts_with_any(word, {"-D", "-U"})) return word;
  // A shared library is found again at each load, and may be huge.
  if (word.ends_with(".so") || word.find(".so.") != std::string::npos) return word;
  if (word.ends_with("=native")) return word + ":" + native_features();
  if (counts_by_contents_alone(word)) {
    if (const auto contents = digest_file(word)) return *contents;
  }
  std::string described = word;
  Words pieces = split(word, ",=@");
  if (pieces.size() > 1) pieces.push_back(word);
  for (const std::string& piece : pieces) {
    if (const auto contents = digest_file(piece)) described += ":" + *contents;
  }
  return described;
}

// Readable, yet "a b" differs from "a", "b".
std::string unambiguous(Words words) {
  for (std::string& word : words) {
    if (word.find_first_of(" (") != std::string::npos) word = text("({}){}", word.size(), word);
  }
  return join(words);
}

}  // namespace

Flags::Flags(const std::string& name, const Words& words, const std::vector<HeaderSet>& versioned) {
  Words counted;
  const auto add_anchor = [&](const fs::path& directory) {
    anchors_[text("{}{}", name, anchors_.size())] = directory;
  };
  for (size_t i = 0; i < words.size(); ++i) {
    const Option* option = kOptions.begin();
    std::optional<std::string> value;
    while (option != kOptions.end() && !(value = take_value(option->name, words, i))) ++option;
    if (!value) {
      flags_.push_back({words[i], {}});
      counted.push_back(with_named_files(words[i]));
      has_hidden_flags_ |= starts_with_any(words[i], {"@", "-Wp,", "-Xpreprocessor"});
      continue;
    }
    const std::string word(option->name);
    const fs::path path =
        option->takes == Takes::kFile ? resolved_parent(*value) : resolved(*value);
    if (option->takes == Takes::kFile) forces_include_ = true;
    if (option->takes == Takes::kThreadCount) {
      flags_.push_back({word + "=" + *value, {}});
    } else if (option->takes == Takes::kFile && !is_present(path)) {  // it is on the search path
      flags_.insert(flags_.end(), {{word, {}}, {*value, {}}});
      append(counted, {word, *value});
    } else if (option->takes == Takes::kFile) {
      flags_.push_back({word, path});
      append(counted, {word, path.filename()});
      add_anchor(path.parent_path());
    } else if (const HeaderSet* set = header_set_of(path, versioned)) {
      flags_.push_back({word, path});
      if (std::count(set->directories.begin(), set->directories.end(), path) == 0) {
        append(counted, {word, set->name + ":" + path.filename().string()});
      }
    } else {
      flags_.push_back({word, path});
      counted.push_back(word);
      add_anchor(path);
      search_path_.push_back(path);
    }
  }
  if (const Words all = with_response_files(words); all.size() > words.size()) {
    for (const std::string& word : all) counted.push_back(with_named_files(word));
  }
  fingerprint_ = unambiguous(counted);
}

Words Flags::render(const std::function<std::string(const fs::path&)>& spell) const {
  Words words;
  for (const Flag& flag : flags_) {
    words.push_back(flag.word);
    if (!flag.path.empty()) words.push_back(spell(flag.path));
  }
  return words;
}

std::string link_fingerprint(const Words& ldflags) {
  Words counted = with_response_files(ldflags);
  std::ranges::transform(counted, counted.begin(), with_named_files);
  return unambiguous(counted);
}

bool counts_by_contents_alone(const std::string& flag) {
  return (flag.ends_with(".a") || flag.ends_with(".o")) && !is_thin_archive(flag);
}

Words library_search_path(const Words& ldflags) {
  Words words;
  for (const std::string& flag : with_response_files(ldflags)) {
    if (flag != "-Xlinker") append(words, split(flag, flag.starts_with("-Wl,") ? "," : ""));
  }
  Words directories = split(environment("LIBRARY_PATH"), ":");
  for (size_t i = 0; i < words.size(); ++i) {
    for (const std::string_view option : {"-L", "--library-path"}) {
      if (auto directory = take_value(option, words, i)) directories.push_back(*directory);
    }
  }
  return directories;
}

const HeaderSet* header_set_of(const fs::path& path, const std::vector<HeaderSet>& sets) {
  for (const HeaderSet& set : sets) {
    for (const fs::path& directory : set.directories) {
      if (below(directory.native(), path.native())) return &set;
    }
  }
  return nullptr;
}

}  // namespace bitkiln::jit
