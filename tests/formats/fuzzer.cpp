// libFuzzer's entry points. With `--seeds DIRECTORY`, it writes a first corpus there and exits.

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "formats/fuzz_target.hpp"

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  if (*count != 3 || std::string_view((*arguments)[1]) != "--seeds") return 0;
  const std::filesystem::path directory = (*arguments)[2];
  std::filesystem::create_directories(directory);
  int number = 0;
  for (const std::string& seed : bitkiln::testing::seed_inputs()) {
    std::ofstream(directory / std::to_string(number++), std::ios::binary) << seed;
  }
  std::exit(0);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  bitkiln::testing::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
