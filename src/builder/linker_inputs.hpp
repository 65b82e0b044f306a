#pragma once

#include "builder/request.hpp"

// What a linker says that it read. GNU ld, gold and lld each leave something out of either of
// their two lists, so both are asked for.
namespace bitkiln::jit {

// The files in the output of --dependency-file, which has scripts too.
Words listed_by_linker(std::string_view dependency_file);

// Removes the lines of --trace from a linker's messages, and returns the files that they name,
// among which are the members of thin archives.
Words take_traced_files(std::string& output);

// Its members stay in files of their own.
bool is_thin_archive(const fs::path& path);

bool is_shared_library(const fs::path& path);

}  // namespace bitkiln::jit
