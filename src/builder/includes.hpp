#pragma once

#include "builder/request.hpp"

// What can be learnt of a source's headers from text. The compiler's own list, not this, decides
// which files count towards a key.
namespace bitkiln::jit {

struct Include {
  std::string name;
  bool quoted = false;
};

// The headers that a file names in #include and __has_include, whatever its conditionals say.
std::vector<Include> named_headers(std::string_view source);

// Whether the text may have the assembler read a file, by .incbin or .include.
bool mentions_embedding(std::string_view source);

// The torch headers outside the stable ABI that the source or the user's headers name, sorted.
Words unstable_torch_headers(const fs::path& source, const std::vector<fs::path>& search_path);

// The library headers that the source includes before anything else, up to the last heavy one of
// torch's; none if it begins with no such header. Including them ahead of it changes nothing.
Words precompilable_headers(const fs::path& source, const std::vector<fs::path>& search_path);

// The prerequisites in a compiler's -MD output. nvcc, unlike the others, does not double a `$`.
Words parse_dependencies(std::string_view rule, bool dollars_doubled);

}  // namespace bitkiln::jit
