// libFuzzer's entry points. `fuzzer` lists the targets. `fuzzer CORPUS [FLAG...]` fuzzes the one
// that the directory CORPUS is named after, and first writes its seeds there.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "fuzz/targets.hpp"

namespace {

bitkiln::testing::FuzzTarget chosen;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::filesystem::path corpus = *count > 1 ? (*arguments)[1] : "";
  for (const auto& target : bitkiln::testing::fuzz_targets()) {
    if (corpus.empty()) std::puts(target.name.c_str());
    if (target.name == corpus.filename()) chosen = target;
  }
  if (!chosen.accepts) std::exit(corpus.empty() ? 0 : 2);
  std::filesystem::create_directories(corpus);
  int number = 0;
  for (const std::string& seed : chosen.seeds())
    std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen.accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
