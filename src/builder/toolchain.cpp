#include "builder/toolchain.hpp"

#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <set>

#include "builder/process.hpp"
#include "builder/words.hpp"

namespace bitkiln::jit {
namespace {

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return ::access(path.c_str(), X_OK) == 0 && fs::is_regular_file(path, ignored);
}

std::vector<fs::path> programs_named(const std::string& name) {
  std::vector<fs::path> programs;
  if (name.find('/') != std::string::npos) {
    programs.emplace_back(fs::absolute(name));
  } else {
    for (const std::string& directory : split(environment("PATH"), ":")) {
      programs.push_back(fs::absolute(directory) / name);
    }
  }
  std::erase_if(programs, [](const fs::path& path) { return !is_program(path); });
  return programs;
}

// The file behind one word of a compiler's command. Under a compiler's name, ccache stands in for
// the next program of that name on the path.
fs::path file_behind(const std::string& word) {
  const std::vector<fs::path> programs = programs_named(word);
  if (programs.empty()) return word;
  const auto is_ccache = [](const fs::path& path) { return resolved(path).filename() == "ccache"; };
  if (is_ccache(programs.front())) {
    for (const fs::path& program : programs_named(fs::path(word).filename())) {
      if (!is_ccache(program)) return program;
    }
  }
  return programs.front();
}

// Adds the digest of each program that a wrapper script names, and so on through other scripts.
void add_programs_behind(const fs::path& script, std::set<fs::path>& seen, Words& digests) {
  constexpr uintmax_t kMostScriptBytes = 16 << 10;
  std::error_code error;
  if (fs::file_size(script, error) > kMostScriptBytes) return;
  const std::string source = read_file(script).value_or("");
  if (!source.starts_with("#!")) return;
  const Words words = split(source, " \t\r\n\"'`;&|()=");
  for (const std::string& word : std::set(words.begin(), words.end())) {
    // A script may have the name of the program that it wraps, so every one of that name counts.
    for (const fs::path& named : programs_named(word)) {
      const fs::path program = resolved(named);
      if (!seen.insert(program).second) continue;
      digests.push_back(digest_program(program).value_or(""));
      add_programs_behind(program, seen, digests);
    }
  }
}

Compiler identify(Words command) {
  const std::vector<fs::path> programs = programs_named(command.front());
  if (programs.empty()) return {};
  Words parts;
  Words wrapped;
  std::set<fs::path> seen;
  for (const std::string& word : with_response_files(command)) {
    const fs::path file = resolved(file_behind(word));
    const auto contents = digest_program(file);
    parts.push_back(contents ? text("{} ({})", file.filename().string(), *contents) : word);
    if (seen.insert(file).second) add_programs_behind(file, seen, wrapped);
  }
  if (!wrapped.empty()) parts.push_back(text("around {}", digest(join(wrapped))));
  command.front() = programs.front();
  return {std::move(command), join(parts), ""};
}

// The lines of what the compiler says as it preprocesses nothing.
Words verbose_report(Command command, const Progress& progress) {
  command.variables.emplace("LC_ALL", "C");
  append(command.words, {"-E", "-v", "-x", "c++", "/dev/null"});
  return split(run(command, progress).output, "\n");
}

std::vector<fs::path> search_list_in(const Words& report) {
  std::vector<fs::path> directories;
  bool in_list = false;
  for (const std::string& line : report) {
    if (in_list && line.starts_with(" ")) {
      directories.emplace_back(trimmed(line));
    } else {
      in_list = line.starts_with("#include ") && line.ends_with(" search starts here:");
    }
  }
  return directories;
}

// In torch's order.
std::vector<fs::path> cuda_homes() {
  std::vector<fs::path> homes = {environment("CUDA_HOME"), environment("CUDA_PATH")};
  for (const fs::path& nvcc : programs_named("nvcc")) {
    homes.push_back(resolved(nvcc).parent_path().parent_path());
  }
  homes.insert(homes.end(), {environment("CUDAHOME"), "/usr/local/cuda"});
  std::erase_if(homes, [](const fs::path& home) { return home.empty(); });
  return homes;
}

// The home of the nvcc that compiles, whose headers and runtime must go with it.
fs::path toolkit() {
  const std::vector<fs::path> homes = cuda_homes();
  for (const char* evidence : {"bin/nvcc", "include/cuda_runtime_api.h"}) {
    for (const fs::path& home : homes) {
      if (is_present(home / evidence)) return fs::absolute(home);
    }
  }
  return {};
}

// conda keeps these under targets/<platform>/ alone.
std::vector<fs::path> toolkit_prefixes() {
  const fs::path home = toolkit();
  if (home.empty()) return {};
  std::vector<fs::path> prefixes = children(home / "targets");
  prefixes.insert(prefixes.begin(), home);
  return prefixes;
}

bool any_has(const std::vector<fs::path>& directories, const std::string& file) {
  return std::any_of(directories.begin(), directories.end(),
                     [&](const fs::path& directory) { return is_present(directory / file); });
}

std::vector<fs::path> toolkit_headers() {
  std::vector<fs::path> directories;
  std::vector<fs::path> prefixes = toolkit_prefixes();
  if (const fs::path extra = environment("CUDA_PATH"); !extra.empty()) prefixes.push_back(extra);
  for (const fs::path& prefix : prefixes) {
    const fs::path directory = resolved(prefix / "include");
    if (is_present(directory) && !std::count(directories.begin(), directories.end(), directory)) {
      directories.push_back(directory);
    }
  }
  return directories;
}

std::string runtime_version(const std::vector<fs::path>& directories) {
  constexpr std::string_view kMarker = "#define CUDART_VERSION";
  for (const fs::path& directory : directories) {
    const std::string header = read_file(directory / "cuda_runtime_api.h").value_or("");
    const size_t position = header.find(kMarker);
    if (position == std::string::npos) continue;
    return std::to_string(std::strtol(header.c_str() + position + kMarker.size(), nullptr, 10));
  }
  return "unknown";
}

}  // namespace

// The ends are where its build id and its section table are. Reading all
// of nvcc would take ten times as long as the rest of a cache hit.
std::optional<std::string> digest_program(const fs::path& path) {
  constexpr uintmax_t kEndBytes = 32 << 10;
  std::error_code error;
  const uintmax_t size = fs::file_size(path, error);
  if (error || size <= 2 * kEndBytes) return digest_file(path);
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string ends(2 * kEndBytes, '\0');
  const auto tail = static_cast<off_t>(size - kEndBytes);
  if (::pread(file.number(), ends.data(), kEndBytes, 0) < 0 ||
      ::pread(file.number(), ends.data() + kEndBytes, kEndBytes, tail) < 0) {
    return std::nullopt;
  }
  return digest_fields({std::to_string(size), ends});
}

const Words& Compiler::require() const {
  if (command.empty()) throw Error(why_missing);
  return command;
}

Compiler find_host_compiler() {
  const std::string chosen(trimmed(environment("CXX")));
  if (!chosen.empty()) {
    const Words words = is_program(chosen) ? Words{chosen} : split_quoted(chosen);
    Compiler compiler = words.empty() ? Compiler() : identify(words);
    compiler.why_missing =
        text("cannot start the C++ compiler: CXX is '{}', not a program", chosen);
    return compiler;
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (Compiler compiler = identify({name}); !compiler.command.empty()) return compiler;
  }
  return {{}, "", "no C++ compiler (c++, g++ or clang++) is on the path; install one or set CXX"};
}

Compiler find_nvcc() {
  const fs::path home = toolkit();
  Compiler compiler = home.empty() ? Compiler() : identify({home / "bin" / "nvcc"});
  compiler.why_missing = "nvcc was not found; install the CUDA toolkit or set CUDA_HOME";
  return compiler;
}

int nvcc_version() {
  int major = 0;
  int minor = 0;
  try {
    const Command command{{find_nvcc().require().front(), "--version"}, {}};
    const std::string output = run(command, Progress()).output;
    const size_t position = std::min(output.find("release "), output.size());
    if (std::sscanf(output.c_str() + position, "release %4d.%2d", &major, &minor) != 2) return 0;
  } catch (const Error& error) {
    log(error.what());
  }
  return major * 1000 + minor * 10;
}

CompilerTraits probe(const Compiler& compiler, const Progress& progress) {
  // Directories that the variables add are the user's, not the system's.
  const Words report =
      verbose_report({compiler.require(), {{"CPATH", {}}, {"CPLUS_INCLUDE_PATH", {}}}}, progress);
  CompilerTraits traits;
  traits.system_directories = search_list_in(report);
  for (const std::string& line : report) {
    if (line.starts_with("gcc version ")) traits.gcc = true;
    if (line.find("clang version ") != std::string::npos) traits.clang = true;
    if (!starts_with_any(line, {" /", " \"/"})) continue;
    if (const std::string first = split_quoted(line).front(); is_program(first)) {
      traits.programs.push_back(first);
    }
  }
  return traits;
}

std::vector<fs::path> header_search_path(const Words& command, const Progress& progress) {
  return search_list_in(verbose_report({command, {}}, progress));
}

std::vector<fs::path> cuda_header_directories(const Host& host, const Words& required) {
  std::vector<fs::path> directories = toolkit_headers();
  if (directories.empty() || std::any_of(required.begin(), required.end(), [&](const auto& name) {
        return !any_has(directories, name);
      })) {
    directories.insert(directories.end(), host.cuda_wheel_headers.begin(),
                       host.cuda_wheel_headers.end());
  }
  return directories;
}

std::vector<HeaderSet> cuda_header_sets(const Host& host) {
  std::vector<HeaderSet> sets = {{"CUDA toolkit", "", toolkit_headers()},
                                 {"CUDA wheels", "", host.cuda_wheel_headers}};
  std::erase_if(sets, [](const HeaderSet& set) { return set.directories.empty(); });
  for (HeaderSet& set : sets) set.version = runtime_version(set.directories);
  return sets;
}

std::optional<fs::path> cuda_runtime_directory() {
  for (const fs::path& prefix : toolkit_prefixes()) {
    for (const char* name : {"lib64", "lib", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"}) {
      if (is_present(prefix / name / "libcudart_static.a")) return prefix / name;
    }
  }
  return std::nullopt;
}

std::string platform() {
  utsname system{};
  ::uname(&system);
  std::array<char, 64> libc{};
  ::confstr(_CS_GNU_LIBC_VERSION, libc.data(), libc.size());
  return join({system.sysname, system.machine, libc.data()});
}

std::string native_features() {
  for (const std::string& line : split(read_file("/proc/cpuinfo").value_or(""), "\n")) {
    if (starts_with_any(line, {"flags", "Features"})) return digest(line);
  }
  return "unknown";
}

}  // namespace bitkiln::jit
