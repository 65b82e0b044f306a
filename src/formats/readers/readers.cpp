#include "formats/readers/readers.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "formats/config/rules.hpp"
#include "formats/tensor_names.hpp"

namespace bitkiln {

extern const Reader kGptqReader;
extern const Reader kAwqGemmReader;
extern const Reader kAwqGemvReader;
extern const Reader kAwqGemvFastReader;
extern const Reader kParoQuantReader;
extern const Reader kCompressedTensorsReader;
extern const Reader kExl2Reader;
extern const Reader kExl3Reader;
extern const Reader kQqqReader;
extern const Reader kFp8Reader;
extern const Reader kE8m0Reader;
extern const Reader kModelOptIntegerReader;
extern const Reader kQuarkIntegerReader;
extern const Reader kNvfp4Reader;
extern const Reader kMxfp4Reader;
extern const Reader kGgmlReader;
extern const Reader kMlxReader;
extern const Reader kBitsAndBytes4BitReader;
extern const Reader kBitsAndBytesInt8Reader;

namespace {

struct Row {
  std::string_view method;
  const Reader* reader;
  // Tensors that only a quantized module has. There are several, so that a module that has lost one
  // is still noticed.
  std::array<std::string_view, 3> marks = {};
  bool (*applies)(const Module& module) = [](const Module&) { return true; };
};

bool has_four_bit_floats(const Module& module) {
  return has_type(module.outline("weight"), kFloat4Types);
}

bool has_e8m0_weight(const Module& module) {
  return module.outline("weight").dtype() == DType::kE8M0;
}

// In ModelOpt's mixed precision, a module's tensors tell.
std::string_view format_of(const Module& module) {
  if (module.settings.format != "mixed") return module.settings.format;
  if (!has_four_bit_floats(module)) return "fp8";
  const Tensor& scale = module.outline("weight_scale");
  return has_type(scale, kFloatTypes) ? "int" : has_type(scale, kExponentTypes) ? "mxfp4" : "nvfp4";
}

bool is_fp8(const Module& module) { return format_of(module) == "fp8"; }
bool is_mxfp4(const Module& module) { return format_of(module) == "mxfp4"; }
bool is_nvfp4(const Module& module) { return format_of(module) == "nvfp4"; }

// A module goes to the first row of its method that applies.
constexpr std::array kRows{
    Row{"gptq", &kGptqReader, {"qweight", "qzeros"}},
    Row{"awq", &kAwqGemmReader, {}, [](const Module& m) { return m.settings.format == "gemm"; }},
    Row{"awq", &kAwqGemvReader, {}, [](const Module& m) { return m.settings.format == "gemv"; }},
    Row{"awq", &kAwqGemvFastReader, {"scaled_zeros"}},
    Row{"compressed-tensors", &kCompressedTensorsReader, {"weight_packed", "weight_shape"}},
    Row{"exl2", &kExl2Reader, {"q_weight", "q_invperm"}},
    Row{"exl3", &kExl3Reader, {"trellis", "suh"}},
    Row{"qqq", &kQqqReader, {"s_channel", "s_group"}},
    Row{"paroquant", &kParoQuantReader},
    // DeepSeek's FP8 checkpoints have their experts in MXFP4.
    Row{"fp8", &kMxfp4Reader, {}, has_four_bit_floats},
    Row{"fp8", &kE8m0Reader, {}, has_e8m0_weight},
    Row{"fp8", &kFp8Reader, {"weight_scale", "weight_scale_inv"}},
    Row{"modelopt", &kFp8Reader, {}, is_fp8},
    Row{"modelopt", &kMxfp4Reader, {}, is_mxfp4},
    Row{"modelopt", &kNvfp4Reader, {}, is_nvfp4},
    Row{"modelopt", &kModelOptIntegerReader},
    Row{"quark", &kFp8Reader, {}, is_fp8},
    Row{"quark", &kMxfp4Reader, {}, is_mxfp4},
    Row{"quark", &kNvfp4Reader, {}, is_nvfp4},
    Row{"quark", &kQuarkIntegerReader},
    Row{"mxfp4", &kMxfp4Reader, {"weight_blocks", "weight_scales"}},
    Row{"gguf", &kGgmlReader, {"ggml_blocks", "ggml_type"}},
    Row{"mlx", &kMlxReader},
    Row{"bitsandbytes",
        &kBitsAndBytesInt8Reader,
        {"SCB"},
        [](const Module& m) {
          return m.outline("weight").dtype() == DType::kI8 && !m.has("weight.absmax");
        }},
    Row{"bitsandbytes", &kBitsAndBytes4BitReader, {"weight.absmax", "weight.quant_map"}},
};

}  // namespace

const Reader& reader_for(const Module& module) {
  const Settings& settings = module.settings;
  if (settings.skipped) {
    refuse("the config leaves this module unquantized, so it does not say how to read it");
  }
  std::string_view method = settings.method;
  // Older EXL2 checkpoints have no config, and neither EXL format needs one.
  if (!settings.names_method && module.has("trellis")) method = "exl3";
  if (!settings.names_method && module.has("q_weight")) method = "exl2";
  if (method != "paroquant" && module.has("pairs") && module.has("theta")) {
    refuse("pairs and theta belong to paroquant, but the config's method is {}", method);
  }
  for (const Row& row : kRows) {
    if (row.method == method && row.applies(module)) return *row.reader;
  }
  refuse("no reader takes the method {}", method);
}

bool marks_quantized_module(std::string_view name, const Tensor& outline) {
  if (name == "weight") {
    return outline.shape().size() == 2 &&
           (has_type(outline, kFloat8Types) || has_type(outline, kFloat4Types) ||
            outline.dtype() == DType::kU32);
  }
  return !name.empty() && std::ranges::any_of(kRows, [&](const Row& row) {
    return std::ranges::count(row.marks, name) != 0;
  });
}

bool is_for_every_format(std::string_view name) {
  return name == "bias" || name == kInputDivisors || is_activation_scale(name);
}

bool is_read_by_any_reader(std::string_view name) {
  const auto reads_it = [&](const Row& row) { return is_one_of(name, row.reader->tensors); };
  return is_for_every_format(name) || std::ranges::any_of(kRows, reads_it);
}

bool has_a_reader(std::string_view method) {
  return std::ranges::count(kRows, method, &Row::method) != 0;
}

std::string list_methods() {
  std::set<std::string_view> seen;
  std::string list;
  for (const Row& row : kRows) {
    if (seen.insert(row.method).second) list += text("{}{}", list.empty() ? "" : ", ", row.method);
  }
  return list;
}

}  // namespace bitkiln
