#include <algorithm>
#include <mutex>
#include <numeric>

#include "base/arithmetic.hpp"
#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// FP8: `weight` [N, K], whose dtype gives the kind of float, and one scale tensor: a single
// element, a grid of blocks if the config has weight_block_size, or else one entry to a row.
//
// The scale's name does not say whether it multiplies or divides. DeepSeek's weight_scale_inv
// multiplies; only GPTQModel's divides, and its config says so.
namespace bitkiln {
namespace {
namespace fp8_reader {

constexpr DTypes kScaleTypes = {DType::kF32, DType::kBF16, DType::kF16, DType::kE8M0, DType::kU8};

std::string_view scale_name(const Module& module) {
  const std::string_view name = only_one_of(module, {"weight_scale_inv", "weight_scale", "scale"});
  if (module.has(name)) return name;
  refuse(
      "weight is {}, but its scale is missing: there is no weight_scale_inv, weight_scale or "
      "scale",
      module.outline("weight").describe());
}

// Zero if the config has no blocks.
struct Block {
  int64_t channels;
  int64_t columns;
};

// In ModelOpt's mixed precision, the config's blocks are FP8_PB_WO's. MXFP8 shows by its scales.
Block block_of(const Module& module) {
  const Settings& settings = module.settings;
  if (settings.format == "mixed" && has_type(module.outline(scale_name(module)), kExponentTypes)) {
    return {1, kMxGroup};
  }
  return {settings.block_channels, settings.block_columns};
}

// ModelOpt stores a grid as [rows, 1, columns, 1].
bool has_spare_axes(const Module& module) {
  const Tensor& scale = module.outline(scale_name(module));
  return block_of(module).columns != 0 && scale.shape().size() == 4 && scale.size() != 1;
}

bool has_blocks(const Module& module) {
  if (has_spare_axes(module) || block_of(module).channels == 1) return true;
  const Tensor& scale = module.outline(scale_name(module));
  const Shape one_to_a_row{module.outline("weight").dim(0), 1};
  return block_of(module).columns != 0 && scale.shape().size() == 2 && scale.size() != 1 &&
         scale.shape() != one_to_a_row;
}

// Whether the grid has more rows than its blocks need, because they start again at each head.
bool has_blocks_by_head(const Module& module) {
  const int64_t channels = module.outline("weight").dim(0);
  const int64_t head = module.conventions.head_outputs;
  const int64_t block = block_of(module).channels;
  const Shape& grid = module.outline(scale_name(module)).shape();
  if (head == 0 || channels % head != 0 || grid.empty()) return false;
  return grid[0] != ceil_div(channels, block) && grid[0] == channels / head * ceil_div(head, block);
}

// The same scales in smaller blocks, which are evenly spaced.
ScaleTable spread_over_heads(const Tensor& grid, int64_t channels, int64_t head, int64_t block) {
  const int64_t finer = std::gcd(head, block);
  const int64_t row_bytes = grid.bytes() / grid.dim(0);
  Tensor values = Tensor::zeros(grid.dtype(), {channels / finer, grid.dim(1)});
  for (int64_t channel = 0; channel < channels; channel += finer) {
    const int64_t row = channel / head * ceil_div(head, block) + channel % head / block;
    std::copy_n(grid.data() + row * row_bytes, row_bytes,
                values.mutable_data() + channel / finer * row_bytes);
  }
  return {values, finer};
}

ModuleSummary summarize(const Module& module) {
  const Tensor& codes = module.outline("weight", kFloat8Types, 2);
  const int64_t channels = codes.dim(0);
  const int64_t columns = codes.dim(1);
  const std::string_view name = scale_name(module);
  const Tensor& scale = module.outline(name);
  const Block block = block_of(module);
  if (has_blocks(module)) {
    // A larger grid may be padded, or have blocks that start again somewhere. Nothing tells which.
    const int64_t rows =
        has_blocks_by_head(module) ? scale.dim(0) : ceil_div(channels, block.channels);
    const int64_t width = ceil_div(columns, block.columns);
    module.expect(name, kScaleTypes,
                  has_spare_axes(module) ? Shape{rows, 1, width, 1} : Shape{rows, width},
                  text("blocks of [{}, {}] in the weight {}", block.channels, block.columns,
                       describe(codes.shape())));
  } else if (scale.size() == 1) {
    module.expect_one_element(name, kScaleTypes);
  } else {
    module.expect(name, kScaleTypes,
                  scale.shape().size() == 1 ? Shape{channels} : Shape{channels, 1},
                  "a scale to each row; blocks need weight_block_size in the config");
  }
  return summary_of(text("fp8-{}", name_of(element_of(codes.dtype()))), 8,
                    has_blocks(module) ? block.columns : -1, channels, columns);
}

void warn_if_mislabelled(const std::string& label, Element element) {
  const std::string_view other = name_of(element).starts_with("e4m3") ? "e5m2" : "e4m3";
  if (label.find(other) == std::string::npos) return;
  static std::once_flag warned;
  std::call_once(warned, [&] {
    warn(text("the config says {}, but weights are {}; following the tensors", label,
              name_of(element)));
  });
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& /*threads*/) {
  Weight weight = blank_weight(summary, element_of(module.outline("weight").dtype()));
  warn_if_mislabelled(module.settings.float_label, weight.codes.element);
  const int64_t channels = summary.out_features;
  Tensor scale = load_scales(module, scale_name(module));
  if (has_spare_axes(module))
    scale = scale.reinterpret(scale.dtype(), {scale.dim(0), scale.dim(2)});
  if (has_blocks(module)) {
    const int64_t block = block_of(module).channels;
    weight.scale = has_blocks_by_head(module)
                       ? spread_over_heads(scale, channels, module.conventions.head_outputs, block)
                       : ScaleTable{scale, block};
  } else if (scale.size() == 1) {
    weight.scale = single_scale(scale, channels);
  } else {
    weight.scale.values = scale.reinterpret(scale.dtype(), {channels, 1});
  }
  weight.scale.divides = module.settings.inverse_scales && scale_name(module) == "weight_scale_inv";
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"weight", 0}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return word_rows(module.load("weight"), 8 * codes.columns(), threads);
}

}  // namespace fp8_reader
}  // namespace

extern const Reader kFp8Reader{fp8_reader::summarize,
                               fp8_reader::read_tables,
                               fp8_reader::find_codes,
                               fp8_reader::read_codes,
                               {"weight", "weight_scale_inv", "weight_scale", "scale"}};

}  // namespace bitkiln
