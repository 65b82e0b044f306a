#pragma once

#include <span>
#include <string>
#include <string_view>

namespace bitkiln::jit {

struct SourceFile {
  std::string_view name;  // as an #include spells it
  std::string_view text;
};

struct CubinRequest {
  std::string label;  // for people: the log and the cache's listing
  std::string source;
  std::span<const SourceFile> headers;
  std::string arch;  // "sm_90a"
};

struct Cubin {
  std::string image;
  std::string report;  // what ptxas said of registers and spills
  bool from_cache = false;
};

// The cubin from the store, or else compiled with NVRTC and stored. A hit does not load NVRTC.
// Threads may compile at once.
Cubin compile_cubin(const CubinRequest& request);

// The version of the NVRTC that compiles, as the driver counts: 13000 for 13.0. Throws, saying how
// to get one, if there is none.
int nvrtc_version();

}  // namespace bitkiln::jit
