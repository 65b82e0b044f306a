#pragma once

#include "builder/request.hpp"

namespace bitkiln::jit {

// Found and identified without running it.
struct Compiler {
  Words command;         // empty if there is none
  std::string identity;  // changes with the program's contents, not with its location or dates
  std::string why_missing;

  // The command; throws if there is none.
  const Words& require() const;
};

// CXX, which may be several words ("ccache g++"), or else c++, g++ or clang++ on the path.
Compiler find_host_compiler();

// Under CUDA_HOME, CUDA_PATH, the path, CUDAHOME or /usr/local/cuda.
Compiler find_nvcc();

// As 13000 for 13.0; 0 if there is no nvcc or it does not say.
int nvcc_version();

// What only running the host compiler tells.
struct CompilerTraits {
  bool gcc = false;
  bool clang = false;
  std::vector<fs::path> system_directories;
  Words programs;  // that do the work, whatever stands before them
};
CompilerTraits probe(const Compiler& compiler, const Progress& progress);

// Every directory in which a host compiler's command looks for headers.
std::vector<fs::path> header_search_path(const Words& command, const Progress& progress);

// Of a program's size and both its ends, or nothing if it cannot be read.
std::optional<std::string> digest_program(const fs::path& path);

// The toolkit's header directories, then the wheels' if the toolkit is absent or lacks one of the
// `required` headers.
std::vector<fs::path> cuda_header_directories(const Host& host, const Words& required);

// The headers of the toolkit and the wheels, each with its version.
std::vector<HeaderSet> cuda_header_sets(const Host& host);

// The toolkit's directory that holds the static CUDA runtime, if any.
std::optional<fs::path> cuda_runtime_directory();

// The processor type and the C library.
std::string platform();

// The instruction sets that -march=native would use.
std::string native_features();

}  // namespace bitkiln::jit
