#include <algorithm>
#include <vector>

#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// ModelOpt's signed integers. pre_quant_scale [K], if present, multiplies the input.
//
//   4 bits (AWQ)  weight uint8 [N/2, K], with the even output in the low nibble;
//                 weight_scale [N, G]
//   8 bits        weight int8 [N, K]; weight_scale [N]
//
// W4A8's weight_scale_2 is for engines that round the weight to FP8 on its way, and cancels out.
namespace bitkiln {
namespace {
namespace modelopt_reader {

bool has_bytes(const Module& module) { return module.outline("weight").dtype() == DType::kI8; }

ModuleSummary summarize(const Module& module) {
  const Tensor& codes = module.outline("weight", {DType::kU8, DType::kI8}, 2);
  const int64_t columns = codes.dim(1);
  if (module.has("pre_quant_scale")) module.expect("pre_quant_scale", kFloatTypes, {columns});
  if (has_bytes(module)) {
    if (module.has("weight_scale_2")) refuse("8-bit integers have no weight_scale_2");
    module.expect("weight_scale", kFloatTypes, {codes.dim(0)}, "a scale to each output");
    return summary_of("modelopt-int8", 8, -1, codes.dim(0), columns);
  }
  // Mixed precision states no size for all layers.
  const int64_t stated = module.settings.group_size;
  const int64_t groups = stated > 0 ? count_groups(columns, stated)
                                    : module.outline("weight_scale", kFloatTypes, 2).dim(1);
  if (columns % (stated > 0 ? stated : groups) != 0) {
    refuse("its {} inputs are not {} groups of one size", columns, groups);
  }
  ModuleSummary summary =
      summary_of("modelopt-int4", 4, columns / groups, 2 * codes.dim(0), columns);
  module.expect("weight_scale", kFloatTypes, {summary.out_features, groups},
                describe_layout(summary));
  return summary;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& /*threads*/) {
  Weight weight = blank_weight(summary);
  CodeRun& run = weight.codes.runs.front();
  run.zero_point = 1 << (run.bits - 1);
  const Tensor scales = module.load("weight_scale");
  weight.scale.values = scales.reinterpret(scales.dtype(), {summary.out_features, weight.groups});
  if (module.has("pre_quant_scale")) weight.before.scales = module.load("pre_quant_scale");
  return weight;
}

CodePlace find_codes(const Module& /*module*/) { return {"weight", 0}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Tensor stored = module.load("weight");
  const int bits = codes.runs.front().bits;
  const int64_t columns = codes.columns();
  Tensor words = Tensor::zeros(DType::kU32, {codes.channels, codes.row_words()});
  threads.for_ranges(codes.channels, rows_per_task(columns), [&](int64_t begin, int64_t end) {
    std::vector<uint8_t> fields(columns);
    for (int64_t channel = begin; channel < end; ++channel) {
      const uint8_t* row = stored.data<uint8_t>() + channel * bits / 8 * columns;
      const auto shift = static_cast<int>(channel * bits % 8);
      std::transform(row, row + columns, fields.begin(), [bits, shift](int byte) {
        return (byte >> shift & ((1 << bits) - 1)) ^ 1 << (bits - 1);
      });
      pack_fields(fields.data(), columns, bits,
                  words.mutable_data<uint32_t>() + channel * words.dim(1));
    }
  });
  return words;
}

}  // namespace modelopt_reader
}  // namespace

extern const Reader kModelOptIntegerReader{
    modelopt_reader::summarize,
    modelopt_reader::read_tables,
    modelopt_reader::find_codes,
    modelopt_reader::read_codes,
    {"weight", "weight_scale", "weight_scale_2", "pre_quant_scale"}};

}  // namespace bitkiln
