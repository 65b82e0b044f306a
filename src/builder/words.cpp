#include "builder/words.hpp"

#include <algorithm>
#include <set>

namespace bitkiln::jit {
namespace {

// "@file" may be a whole word, or a part of "-Wl,@file" or "-Xcompiler=@file". nvcc's own way is
// "--options-file a,b".
Words response_files_in(const std::string& word, const std::string& previous) {
  constexpr std::string_view kOptions[] = {"--options-file", "-optf"};
  for (const std::string_view option : kOptions) {
    if (previous == option) return split(word, ",");
    if (word.starts_with(text("{}=", option))) return split(word.substr(option.size() + 1), ",");
  }
  Words files;
  for (size_t at = word.find('@'); at != std::string::npos; at = word.find('@', at + 1)) {
    if (at > 0 && word[at - 1] != ',' && word[at - 1] != '=') continue;
    files.push_back(word.substr(at + 1, at == 0 ? std::string::npos : word.find(',', at) - at - 1));
  }
  return files;
}

}  // namespace

Words split(std::string_view whole, std::string_view separators) {
  Words pieces;
  for (size_t begin = 0; begin < whole.size();) {
    const size_t end = std::min(whole.find_first_of(separators, begin), whole.size());
    if (end > begin) pieces.emplace_back(whole.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

Words split_quoted(std::string_view line) {
  Words words(1);
  char quote = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (c == '\\' && i + 1 < line.size()) {
      words.back() += line[++i];
    } else if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else if (quote == 0 && trimmed({&c, 1}).empty()) {
      if (!words.back().empty()) words.emplace_back();
    } else {
      words.back() += c;
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

Words with_response_files(const Words& words) {
  Words all;
  Words pending(words.rbegin(), words.rend());
  std::set<fs::path> seen;  // a file may name itself
  while (!pending.empty()) {
    const Words files = response_files_in(pending.back(), all.empty() ? "" : all.back());
    all.push_back(std::move(pending.back()));
    pending.pop_back();
    for (const std::string& file : files) {
      const std::optional<std::string> contents = read_file(file);
      if (!contents || !seen.insert(resolved(file)).second) continue;
      const Words inner = split_quoted(*contents);
      pending.insert(pending.end(), inner.rbegin(), inner.rend());
    }
  }
  return all;
}

std::string join(const Words& words, std::string_view separator) {
  std::string whole;
  for (const std::string& word : words) {
    if (&word != words.data()) whole += separator;
    whole += word;
  }
  return whole;
}

std::string_view trimmed(std::string_view value) {
  constexpr std::string_view kSpace = " \t\r\n\f\v";
  const size_t begin = value.find_first_not_of(kSpace);
  if (begin == std::string_view::npos) return {};
  return value.substr(begin, value.find_last_not_of(kSpace) + 1 - begin);
}

bool starts_with_any(std::string_view word, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return word.starts_with(prefix); });
}

bool any_starts_with(const Words& words, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(words.begin(), words.end(),
                     [&](const std::string& word) { return starts_with_any(word, prefixes); });
}

}  // namespace bitkiln::jit
