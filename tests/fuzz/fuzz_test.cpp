#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "fuzz/targets.hpp"

namespace bitkiln::testing {

void PrintTo(const FuzzTarget& target, std::ostream* stream) { *stream << target.name; }

namespace {

constexpr int kTrials = 1000;

std::string mutated(std::string input, std::mt19937_64& random) {
  if (input.size() == 1) {  // a reader's, which takes edits
    for (int i = 0; i < 6; ++i) input += static_cast<char>(i % 2 == 1 && i > 1 ? 0 : random() % 40);
    return input;
  }
  // Most of the structure is at the start.
  const size_t reach = random() % 4 == 0 ? input.size() : std::min<size_t>(input.size(), 700);
  input[random() % reach] = static_cast<char>(random() % 2 == 0 ? random() : '0' + random() % 10);
  return input;
}

class Mutations : public ::testing::TestWithParam<FuzzTarget> {};

// A short, seeded stand-in for libFuzzer, which any compiler can run.
TEST_P(Mutations, AreReadOrRefused) {
  const FuzzTarget& target = GetParam();
  const std::vector<std::string> seeds = target.seeds();
  for (const std::string& seed : seeds) ASSERT_TRUE(target.accepts(seed)) << seed.substr(0, 200);
  std::mt19937_64 random(1);
  int accepted = 0;
  for (int trial = 0; trial < kTrials; ++trial)
    accepted += target.accepts(mutated(seeds[trial % seeds.size()], random)) ? 1 : 0;
  EXPECT_GT(accepted, kTrials / 50);
  EXPECT_LT(accepted, kTrials - kTrials / 50);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, Mutations, ::testing::ValuesIn(fuzz_targets()),
                         ::testing::PrintToStringParamName());

class EdgeCases : public ::testing::TestWithParam<FuzzTarget> {};

TEST_P(EdgeCases, AreReadOrRefused) {
  int refused = 0;
  const std::vector<std::string> inputs = GetParam().edge_cases();
  for (const std::string& input : inputs)
    EXPECT_NO_THROW(refused += GetParam().accepts(input) ? 0 : 1)
        << ::testing::PrintToString(input);
  EXPECT_GT(refused, std::ssize(inputs) / 2);
}

INSTANTIATE_TEST_SUITE_P(Fuzz, EdgeCases, ::testing::ValuesIn(reader_targets()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace bitkiln::testing
