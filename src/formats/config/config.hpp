#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.hpp"

namespace bitkiln {

constexpr int64_t kMaxConfigBytes = 16'000'000;
constexpr int64_t kMxGroup = 32;  // the inputs that share a scale in MXFP4 and MXFP8

// A Hadamard transform that compressed-tensors applies to a layer's input or output as it runs.
struct OnlineTransform {
  std::string scheme;
  bool is_on_output = false;
  bool is_inverse = false;
  bool is_random = false;  // or learned, so that only the stored matrix tells what it is
  int64_t block = -1;      // -1 for the whole row

  std::string matrix_name() const {
    return scheme + (is_on_output ? "_output" : "_input") + ".weight";
  }
};

// What a quantization config says about one module. Names are in lower case.
struct Settings {
  bool skipped = false;  // the config leaves the module unquantized

  // One of those in readers/readers.cpp. A config may have another label for it.
  std::string method;
  // The layout within the method (gptq_v2, gemv, pack-quantized, nvfp4, ...), or else the method.
  std::string format;
  bool names_method = false;  // the method is stated, and no default

  int bits = 4;
  int64_t group_size = 128;       // -1 for a whole row
  std::optional<bool> symmetric;  // true unless stated
  std::optional<DType> word_type;
  bool static_groups = false;
  bool scattered_groups = false;  // act-order: a tensor must tell each input's group

  // GPTQ.
  bool rotated = false;                  // the input first passes through rotation_hadamard()
  std::optional<int> gptqmodel_version;  // the writer's, as 1000 · major + minor

  // Block scales: FP8 and compressed-tensors. Zero if there are none.
  int64_t block_channels = 0;
  int64_t block_columns = 0;
  bool inverse_scales = false;  // FP8: weight_scale_inv divides
  std::string float_label;      // FP8: what the config calls the weight's type

  // compressed-tensors and Quark.
  std::string strategy;
  bool float_codes = false;
  bool has_awq_order = false;  // of the nibbles in a word
  std::vector<OnlineTransform> transforms;
};

struct ConfigRules;

// A checkpoint's quantization config. Copies share it, and any number of threads may use it.
class Config {
 public:
  // `json` is the quantization_config object. Throws a FormatError that begins with `source` if it
  // is malformed, or describes a format that the library does not read.
  static Config parse(std::string_view json, std::string_view source = "quantization config");

  const std::string& method() const;
  Settings settings(std::string_view module) const;

  bool has_transforms() const;
  std::vector<OnlineTransform> transforms_of(std::string_view module, bool is_linear) const;
  // Whether a tensor of this full name is the matrix of one.
  bool is_transform_tensor(std::string_view name) const;

 private:
  std::shared_ptr<const ConfigRules> rules_;
};

}  // namespace bitkiln
