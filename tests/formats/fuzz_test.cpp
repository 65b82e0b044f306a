#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "formats/fuzz_target.hpp"

namespace bitkiln::testing {
namespace {

// A short, seeded stand-in for libFuzzer, which any compiler can run.
TEST(Mutations, AreReadOrRefused) {
  std::mt19937_64 random(1);
  int accepted = 0;
  int refused = 0;
  for (const std::string& seed : seed_inputs()) {
    ASSERT_TRUE(try_input(seed)) << seed.substr(0, 200);
    for (int trial = 0; trial < 40; ++trial) {
      std::string input = seed;
      // Most of the structure is at the start.
      const size_t at =
          random() % (trial % 4 == 0 ? seed.size() : std::min<size_t>(seed.size(), 700));
      if (trial % 4 == 1 && seed.ends_with(kEditsMark)) {
        for (int i = 0; i < 4; ++i) input += static_cast<char>(random() % 40);
      } else {
        input[at] = static_cast<char>(trial % 2 == 0 ? random() : '0' + random() % 10);
      }
      ++(try_input(input) ? accepted : refused);
    }
  }
  EXPECT_GT(accepted, 1000);
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace bitkiln::testing
