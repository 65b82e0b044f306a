#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/threads.hpp"
#include "formats/config/config.hpp"
#include "weight/weight.hpp"

// From one module's tensors, in any checkpoint format, to a Weight. Every fault is a FormatError
// that names the module, the tensor and the values.
namespace bitkiln {

// Keyed by the name within the module: "qweight", "scales", "bias".
using TensorMap = std::map<std::string, Tensor, std::less<>>;

// The arguments of shard().
struct Cut {
  int dim = 0;
  int64_t start = 0;
  int64_t stop = 0;
};

struct ReadOptions {
  // The layer's true size, or 0 if the caller does not know it. A format that pads its layers
  // (EXL2, EXL3) is cut to this size; any other must have it already.
  int64_t in_features = 0;
  int64_t out_features = 0;

  // Leaves Codes::words an outline and its bytes unread, which is enough for blueprint_of().
  bool without_codes = false;

  // Gives that shard of the weight, and leaves the codes of the rest unread.
  std::optional<Cut> cut = std::nullopt;
};

// What the tensors' types and shapes tell of a module.
struct ModuleSummary {
  std::string format;      // "gptq", "awq-gemm", "exl3", "nvfp4", ...
  double bits = 0;         // of a code; an average for EXL2
  int64_t group_size = 0;  // -1 if a row has one scale; the largest for EXL2
  int64_t in_features = 0;
  int64_t out_features = 0;
  int64_t bytes = 0;  // of all the module's tensors
  bool has_bias = false;

  // Whether the codes alone take more than the checkpoint does, as those of a codebook do.
  bool is_widened() const { return code_bytes() > bytes; }
  int64_t code_bytes() const {
    return static_cast<int64_t>(bits * static_cast<double>(in_features * out_features) / 8);
  }

  auto operator<=>(const ModuleSummary&) const = default;  // NOLINT(modernize-use-nullptr)
};

// The result is valid, and may share the tensors' elements.
Weight read_weight(const TensorMap& tensors, const Config& config, std::string_view module,
                   const Threads& threads, const ReadOptions& options = {});

}  // namespace bitkiln
