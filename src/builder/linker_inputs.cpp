#include "builder/linker_inputs.hpp"

#include <fstream>

#include "builder/includes.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

// Padded with zeros if the file is shorter.
std::string first_bytes(const fs::path& path, std::streamsize count) {
  std::string bytes(count, '\0');
  if (is_file(path)) std::ifstream(path, std::ios::binary).read(bytes.data(), count);
  return bytes;
}

// A line is "file", "archive(member)", "(archive)member" or "-lname (file)".
Words files_traced_by(const std::string& line) {
  if (is_file(line)) return {line};
  const size_t open = line.rfind('(');
  const size_t close = line.rfind(')');
  if (open == std::string::npos || close == std::string::npos || close < open) return {};
  const std::string before = line.substr(0, open);
  const std::string inside = line.substr(open + 1, close - open - 1);
  if ((before.empty() || before.starts_with("-l")) && is_file(inside)) return {inside};
  if (!is_file(before)) return {};
  const fs::path member = fs::path(before).parent_path() / inside;
  return is_thin_archive(before) && is_file(member) ? Words{before, member} : Words{before};
}

}  // namespace

Words listed_by_linker(std::string_view dependency_file) {
  Words files;
  // Each file also has a rule of its own on one line, where it needs no escapes. lld adds them.
  for (std::string line : split(dependency_file, "\n")) {
    if (!line.ends_with(':')) continue;
    line.pop_back();
    if (is_file(line)) {
      files.push_back(std::move(line));
    } else {
      append(files, parse_dependencies(text(":{}", line), true));
    }
  }
  return files;
}

Words take_traced_files(std::string& output) {
  Words files;
  std::string messages;
  for (const std::string& line : split(output, "\n")) {
    const Words traced = files_traced_by(line);
    append(files, traced);
    if (traced.empty()) messages += line + "\n";
  }
  output = std::move(messages);
  return files;
}

bool is_thin_archive(const fs::path& path) { return first_bytes(path, 8) == "!<thin>\n"; }

bool is_shared_library(const fs::path& path) {
  constexpr int kTypeOffset = 16;  // of e_type in an ELF header, which is little-endian here
  constexpr char kDynamic = 3;
  const std::string header = first_bytes(path, kTypeOffset + 1);
  return header.starts_with("\177ELF") && header[kTypeOffset] == kDynamic;
}

}  // namespace bitkiln::jit
