#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "jit/manifest.hpp"

namespace bitkiln::jit {

using Words = std::vector<std::string>;

// Headers that count by their version, not their contents or location: torch's, Python's, CUDA's.
struct HeaderSet {
  std::string name;
  std::string version;
  std::vector<fs::path> directories;
};

// Compute capabilities, as 90 for 9.0.
struct Gpus {
  std::vector<int> visible;
  int highest_supported = 0;  // a newer GPU is taken for this one; 0 for no limit
  bool merge_visible = true;  // with TORCH_CUDA_ARCH_LIST
};

// What the program that will load a library asks of it.
struct Host {
  std::vector<HeaderSet> headers;
  Notes versions;  // that the library depends on, whatever it includes
  Words macros;    // "NAME=value", for the sources alone: no precompiled header may need them
  Words libraries;
  std::vector<fs::path> library_directories;
  std::string standard = "c++17";  // unless the flags name one
  bool stable_abi_only = false;    // refuse torch's other headers
  bool needs_cuda = false;         // the toolkit's headers, even without a .cu source
  std::vector<fs::path> cuda_wheel_headers;
};

struct BuildRequest {
  std::string name;
  std::vector<fs::path> sources;
  Words cflags;
  Words cuda_cflags;
  std::vector<fs::path> include_paths;
  Words ldflags;
  Host host;
  Gpus gpus;
  std::optional<fs::path> cache_root;
  bool rebuild = false;
  bool verbose = false;
};

inline bool is_cuda_source(const fs::path& source) { return source.extension() == ".cu"; }

// A failure that says nothing about the sources, so trying again may work: a time-out, a cancel.
class Interrupted : public Error {
 public:
  using Error::Error;
};

// Shared between long work and the thread that watches it.
class Progress {
 public:
  struct State {
    int done = 0;
    int total = 0;
    std::string activity;  // empty until there is something to wait for
    std::string reason;    // why the cache missed
  };

  void cancel() { cancelled_ = true; }
  void throw_if_cancelled() const {
    if (cancelled_) fail<Interrupted>("the build was cancelled");
  }

  template <class Change>
  void update(const Change& change) {
    const std::lock_guard guard(mutex_);
    change(state_);
  }
  State state() const {
    const std::lock_guard guard(mutex_);
    return state_;
  }

 private:
  std::atomic<bool> cancelled_ = false;
  mutable std::mutex mutex_;
  State state_;
};

}  // namespace bitkiln::jit
