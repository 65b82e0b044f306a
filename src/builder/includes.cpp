#include "builder/includes.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

constexpr size_t kMaxNesting = 200;  // the compilers' own limit

// The non-blank lines without comments, continued ones joined, and "# if" spelt "#if".
Words logical_lines(std::string_view source) {
  if (source.starts_with("\xEF\xBB\xBF")) source.remove_prefix(3);
  std::string plain;
  bool in_string = false;
  while (!source.empty()) {
    size_t length = 1;
    if (starts_with_any(source, {"\\\n", "\\\r\n"})) {
      length = source.find('\n') + 1;
    } else if (!in_string && source.starts_with("//")) {
      length = source.find('\n');
    } else if (!in_string && source.starts_with("/*")) {
      length = std::min(source.find("*/", 2), source.size()) + 2;
      plain += ' ';
    } else {
      if (source.front() == '\\') length = 2;
      if (source.starts_with("'\"'")) length = 3;
      if (source.front() == '"') in_string = !in_string;
      if (source.front() == '\n') in_string = false;
      plain += source.substr(0, length);
    }
    source.remove_prefix(std::min(length, source.size()));
  }
  Words lines;
  for (const std::string& line : split(plain, "\n")) {
    const std::string_view content = trimmed(line);
    if (content.starts_with('#')) {
      lines.push_back(text("#{}", trimmed(content.substr(1))));
    } else if (!content.empty()) {
      lines.emplace_back(content);
    }
  }
  return lines;
}

std::optional<Include> header_at(std::string_view rest) {
  rest = trimmed(rest);
  if (rest.starts_with('(')) rest = trimmed(rest.substr(1));
  if (!starts_with_any(rest, {"<", "\""})) return std::nullopt;
  const bool quoted = rest.front() == '"';
  const size_t end = rest.find(quoted ? '"' : '>', 1);
  if (end == std::string::npos || end == 1) return std::nullopt;
  return Include{std::string(rest.substr(1, end - 1)), quoted};
}

std::optional<Include> included_by(std::string_view line) {
  constexpr std::string_view kDirective = "#include";
  if (!line.starts_with(kDirective)) return std::nullopt;
  return header_at(line.substr(kDirective.size()));
}

std::optional<fs::path> find_user_header(const Include& include, const fs::path& includer,
                                         std::vector<fs::path> search_path) {
  if (include.quoted || include.name.starts_with('/')) {
    search_path.insert(search_path.begin(), includer.parent_path());
  }
  std::error_code ignored;
  for (const fs::path& directory : search_path) {
    const fs::path path = directory / include.name;
    if (fs::is_regular_file(path, ignored)) return resolved_parent(path);
  }
  return std::nullopt;
}

bool is_unstable_torch_header(std::string_view name) {
  return starts_with_any(name, {"ATen/", "c10/", "caffe2/", "torch/"}) &&
         !starts_with_any(name, {"torch/csrc/stable/", "torch/headeronly/"});
}

void remove_include_guard(Words& lines) {
  if (lines.size() < 3 || !lines.back().starts_with("#endif")) return;
  const Words test = split(lines[0], " \t");
  if (test.size() == 2 && test[0] == "#ifndef" &&
      split(lines[1], " \t") == Words{"#define", test[1]}) {
    lines = Words(lines.begin() + 2, lines.end() - 1);
  }
}

// Adds the library headers with which `file` begins, and says whether it has nothing else.
bool add_leading_headers(const fs::path& file, const std::vector<fs::path>& search_path,
                         std::set<fs::path>& seen, Words& headers) {
  if (!seen.insert(file).second) return true;
  if (seen.size() > kMaxNesting) return false;
  Words lines = logical_lines(read_file(file).value_or(""));
  if (seen.size() > 1) remove_include_guard(lines);
  for (const std::string& line : lines) {
    if (line == "#pragma once") continue;
    const std::optional<Include> include = included_by(line);
    if (!include) return false;
    const std::optional<fs::path> own = find_user_header(*include, file, search_path);
    if (!own) headers.push_back(include->name);
    if (own && !add_leading_headers(*own, search_path, seen, headers)) return false;
  }
  return true;
}

}  // namespace

std::vector<Include> named_headers(std::string_view source) {
  constexpr std::string_view kTest = "__has_include";
  std::vector<Include> includes;
  for (const std::string& line : logical_lines(source)) {
    if (auto include = included_by(line)) includes.push_back(std::move(*include));
    for (size_t at = line.find(kTest); at != std::string::npos; at = line.find(kTest, at + 1)) {
      if (auto include = header_at(std::string_view(line).substr(at + kTest.size()))) {
        includes.push_back(std::move(*include));
      }
    }
  }
  return includes;
}

bool mentions_embedding(std::string_view source) {
  // Macros build the directive from pieces of strings, and assemblers ignore its case.
  std::string lowered(source);
  for (char& c : lowered) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return std::ranges::any_of(
      std::array{"incbin", "\".inc", ".include ", ".include\t", ".include\\"},
      [&](const char* piece) { return lowered.find(piece) != std::string::npos; });
}

Words unstable_torch_headers(const fs::path& source, const std::vector<fs::path>& search_path) {
  std::set<std::string> offenders;
  std::set<fs::path> seen = {source};
  for (std::vector<fs::path> pending = {source}; !pending.empty();) {
    const fs::path file = std::move(pending.back());
    pending.pop_back();
    for (const std::string& line : logical_lines(read_file(file).value_or(""))) {
      const std::optional<Include> include = included_by(line);
      if (!include) continue;
      if (is_unstable_torch_header(include->name)) offenders.insert(include->name);
      const std::optional<fs::path> own = find_user_header(*include, file, search_path);
      if (own && seen.insert(*own).second) pending.push_back(*own);
    }
  }
  return {offenders.begin(), offenders.end()};
}

Words precompilable_headers(const fs::path& source, const std::vector<fs::path>& search_path) {
  std::set<fs::path> seen;
  Words headers;
  add_leading_headers(source, search_path, seen, headers);
  while (!headers.empty() && !is_unstable_torch_header(headers.back())) headers.pop_back();
  return headers;
}

Words parse_dependencies(std::string_view rule, bool dollars_doubled) {
  rule.remove_prefix(std::min(rule.find(':'), rule.size() - 1) + 1);
  Words paths(1);
  while (!rule.empty()) {
    const bool escaped = starts_with_any(rule, {"\\ ", "\\#", "\\\t"}) ||
                         (dollars_doubled && rule.starts_with("$$"));
    const size_t length = escaped || rule.starts_with("\\\n") ? 2 : 1;
    const char c = rule[length - 1];
    if (c == '\n' && length == 1) break;  // the rule's end; -MP adds others
    if (escaped || (c != ' ' && c != '\t' && c != '\n')) {
      paths.back() += c;
    } else if (!paths.back().empty()) {
      paths.emplace_back();
    }
    rule.remove_prefix(length);
  }
  if (paths.back().empty()) paths.pop_back();
  return paths;
}

}  // namespace bitkiln::jit
