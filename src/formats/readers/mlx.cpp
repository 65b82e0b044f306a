#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// MLX: `weight` is uint32 [N, K · bits / 32], each row one stream of codes, and `scales` is [N, G].
//
//   affine  integer codes; `biases` [N, G] is added after scaling
//   mxfp4   e2m1 codes, e8m0 scales
//   mxfp8   e4m3 codes, e8m0 scales
//   nvfp4   e2m1 codes, e4m3 scales
namespace bitkiln {
namespace {
namespace mlx_reader {

bool is_affine(const Module& module) { return module.settings.format == "affine"; }

ModuleSummary summarize(const Module& module) {
  const Settings& settings = module.settings;
  const Tensor& codes = module.outline("weight", kWord32Types, 2);
  const int64_t columns = 32 * codes.dim(1) / settings.bits;
  if (settings.group_size < 1 || 32 * codes.dim(1) % settings.bits != 0 ||
      columns % settings.group_size != 0) {
    refuse("weight is {}, which holds no whole groups of {} codes of {} bits", codes.describe(),
           settings.group_size, settings.bits);
  }
  const ModuleSummary summary = summary_of("mlx-" + settings.format, settings.bits,
                                           settings.group_size, codes.dim(0), columns);
  const Shape per_group{codes.dim(0), columns / settings.group_size};
  if (is_affine(module)) {
    module.expect("scales", kFloatTypes, per_group, describe_layout(summary));
    module.expect("biases", kFloatTypes, per_group, describe_layout(summary));
    return summary;
  }
  if (settings.bits != (settings.format == "mxfp8" ? 8 : 4) || module.has("biases")) {
    refuse("the mode {} has neither biases nor a choice of bits", settings.format);
  }
  module.expect("scales", {DType::kU8}, per_group, describe_layout(summary));
  return summary;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& /*threads*/) {
  const std::string& mode = module.settings.format;
  const Tensor scales = module.load("scales");
  if (is_affine(module)) {
    Weight weight = blank_weight(summary);
    weight.scale.values = scales;
    weight.offset.values = module.load("biases");
    return weight;
  }
  Weight weight = blank_weight(summary, mode == "mxfp8" ? Element::kE4M3 : Element::kE2M1);
  weight.scale.values =
      scales.reinterpret(mode == "nvfp4" ? DType::kE4M3 : DType::kE8M0, scales.shape());
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"weight", 0}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return word_rows(module.load("weight"), 32 * codes.row_words(), threads);
}

}  // namespace mlx_reader
}  // namespace

extern const Reader kMlxReader{mlx_reader::summarize,
                               mlx_reader::read_tables,
                               mlx_reader::find_codes,
                               mlx_reader::read_codes,
                               {"weight", "scales", "biases"}};

}  // namespace bitkiln
