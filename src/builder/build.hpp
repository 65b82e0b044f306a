#pragma once

#include "builder/request.hpp"
#include "jit/store.hpp"

namespace bitkiln::jit {

struct Library {
  fs::path path;
  Entry entry;  // while it lives, the file does
};

// Waits for nobody.
std::optional<Library> find_library(const BuildRequest& request);

// The shared library from the store, or else built and stored. A hit starts no process.
Library build_library(const BuildRequest& request, Progress& progress);

// The directory of the cached library or, if there is none, one below which it will be put.
fs::path library_directory(const BuildRequest& request);

// Removes every library of that name and the objects compiled for them; returns their directories.
std::vector<fs::path> forget_library(const Store& store, const std::string& name);

}  // namespace bitkiln::jit
