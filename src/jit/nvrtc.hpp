#pragma once

#include <span>
#include <string>
#include <string_view>

#include "jit/source_file.hpp"

namespace bitkiln::jit {

struct CubinRequest {
  std::string label;  // for people: the log and the cache's listing
  std::string source;
  std::span<const SourceFile> headers;
  std::string arch;  // the GPU's: "sm_90a"
  // As the driver counts: 12080 for 12.8. A driver loads cubins of its own major version and older
  // ones. 0 means any.
  int driver_version = 0;
};

struct Cubin {
  std::string image;
  std::string report;  // what ptxas said of registers and spills
  bool from_cache = false;
};

// The cubin from the store, or else compiled with NVRTC and stored. A hit does not load NVRTC.
// Threads may compile at once. With BITKILN_CACHE_ONLY set, a miss is an error.
Cubin compile_cubin(const CubinRequest& request);

// The version of the preferred NVRTC, as the driver counts: 13000 for 13.0. Throws, saying how
// to get one, if there is none, and naming both versions if all are too new for the driver.
int nvrtc_version(int driver_version = 0);

// A directory to search for NVRTC: after one that the process has loaded already, and before the
// loader's path and the toolkits. For the copy that came with torch.
void add_nvrtc_directory(const std::string& directory);

}  // namespace bitkiln::jit
