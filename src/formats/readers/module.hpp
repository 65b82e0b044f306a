#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>

#include "base/error.hpp"
#include "formats/config/model_facts.hpp"
#include "formats/containers/safetensors.hpp"
#include "formats/read.hpp"

namespace bitkiln {

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kFloatTypes = {DType::kF16, DType::kBF16, DType::kF32};
inline constexpr DTypes kWord32Types = {DType::kI32, DType::kU32};
inline constexpr DTypes kWord16Types = {DType::kI16, DType::kU16};
inline constexpr DTypes kFloat8Types = {DType::kE4M3, DType::kE5M2, DType::kE4M3Fnuz,
                                        DType::kE5M2Fnuz};
inline constexpr DTypes kFloat4Types = {DType::kU8, DType::kI8, DType::kE2M1Pair};
inline constexpr DTypes kExponentTypes = {DType::kU8, DType::kE8M0};
inline constexpr DTypes kIndexTypes = {DType::kI32, DType::kI64};

bool has_type(const Tensor& tensor, DTypes dtypes);

// A tensor [K] that a module of any format may have. The layer's input is divided by it.
inline constexpr std::string_view kInputDivisors = "input_divisors";

// What a reader is given: one module's tensors, by their names within it, and its settings. Only
// load() touches elements.
struct Module {
  StoredTensors tensors;
  Settings settings;
  ReadOptions options;
  Conventions conventions{};
  bool is_transposed = false;  // its matrices are; a reader never sees that

  bool has(std::string_view name) const { return tensors.contains(name); }

  // The outline of a tensor that must be there.
  const Tensor& outline(std::string_view name) const;

  // The same, if it has one of these types and `rank` dimensions of a possible size.
  const Tensor& outline(std::string_view name, DTypes dtypes, size_t rank) const;

  // `reason` says where the shape comes from: "4 bits and groups of 128".
  void expect(std::string_view name, DTypes dtypes, const Shape& shape,
              std::string_view reason = {}) const;
  void expect_one_element(std::string_view name, DTypes dtypes) const;

  Tensor load(std::string_view name) const;
};

// The module's name is added on the way out.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> pattern, Args&&... args) {
  fail<FormatError>(pattern, std::forward<Args>(args)...);
}

// The tensor that holds the codes. One of its first two axes follows the outputs, in order, and the
// other the inputs.
struct CodePlace {
  std::string_view tensor;
  size_t channel_axis;
};

// One checkpoint format. Each step may rely on what the steps before it have checked.
struct Reader {
  // Checks types and shapes. The features are those stored, padding included.
  ModuleSummary (*summarize)(const Module& module);
  // Everything but the bias and Codes::words.
  Weight (*read_tables)(const Module& module, const ModuleSummary& summary, const Threads& threads);
  // Null if no slice of one tensor has the codes of a shard, which then takes reading them all.
  CodePlace (*find_codes)(const Module& module);
  // For a shard, that tensor and `codes` are narrower than the layer, and nothing else is.
  Tensor (*read_codes)(const Module& module, const Codes& codes, const Threads& threads);
  // The names of all that it reads, but the bias. A module with any other tensor is refused.
  std::initializer_list<std::string_view> tensors;
  bool pads_features = false;
};

ModuleSummary summarize_module(const Module& module, std::string_view name);
Weight read_module(const Module& module, std::string_view name, const Threads& threads);

// For readers.

// Refuses sizes beyond the limits.
ModuleSummary summary_of(std::string format, double bits, int64_t group_size, int64_t channels,
                         int64_t columns);

// 4, for a format that has no other width, unless the config says otherwise.
int four_bits(const Module& module);

// A group size of -1 means one group.
int64_t count_groups(int64_t columns, int64_t group_size);

// "4 bits, 512 inputs in groups of 128 and 64 outputs"
std::string describe_layout(const ModuleSummary& summary);

// A weight with one width of code and consecutive groups, and no tables yet.
Weight blank_weight(const ModuleSummary& summary, Element element = Element::kInteger);

// A group_of from a stored index, every entry of which must be below `groups`.
Tensor read_group_index(const Module& module, std::string_view name, int64_t groups);

// The one of these tensors that the module has, or else the last.
std::string_view only_one_of(const Module& module, std::initializer_list<std::string_view> names);

// Refuses a module whose config says that only the absent `index` tells each input's group.
void expect_groups_in_order(const Module& module, std::string_view index, int64_t groups);

// A scale that is stored as uint8 is an e8m0 exponent.
Tensor load_scales(const Module& module, std::string_view name);

// One entry for the whole weight.
ScaleTable single_scale(const Tensor& scale, int64_t channels);

// Refuses the zero points of a weight that is labelled symmetric unless all are 2^(bits - 1).
void expect_symmetric(const Weight& weight, std::string_view tensor, std::string_view advice);

// The minifloat that an 8-bit float type holds.
Element element_of(DType dtype);

}  // namespace bitkiln
