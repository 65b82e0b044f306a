#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "weight/weight.hpp"

namespace bitkiln::testing {

// One parser, as a fuzzer sees it.
struct FuzzTarget {
  std::string name;
  std::function<std::vector<std::string>()> seeds;  // all accepted
  // Whether the bytes were accepted. An exception is a fault.
  std::function<bool(std::string_view)> accepts;
  // Inputs that are few enough to try them all. Null if it has none.
  std::function<std::vector<std::string>()> edge_cases = nullptr;
};

std::vector<FuzzTarget> file_targets();
std::vector<FuzzTarget> reader_targets();
FuzzTarget cache_target();

inline std::vector<FuzzTarget> fuzz_targets() {
  std::vector<FuzzTarget> targets = file_targets();
  for (FuzzTarget& reader : reader_targets()) targets.push_back(std::move(reader));
  targets.push_back(cache_target());
  return targets;
}

constexpr int64_t kMostFuzzedElements = 1 << 17;  // keeps each try quick

// A FormatError is the one right way for `read` to refuse. What it accepts must then survive all
// that users do with a weight.
bool reads_a_usable_weight(const std::function<Weight()>& read);

}  // namespace bitkiln::testing
