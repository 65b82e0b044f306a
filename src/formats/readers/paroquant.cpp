#include "formats/readers/module.hpp"

// ParoQuant: AWQ's GEMM tensors, and a transform of the input that undoes the weight's rotation.
//
//   channel_scales  [1, K]         multiplies the input first
//   pairs           [rounds, K]    indices within a quantization group, two to a rotation
//   theta           [rounds, K/2]  radians
namespace bitkiln {

extern const Reader kAwqGemmReader;

namespace {
namespace paroquant_reader {

int64_t rotation_group(const ModuleSummary& summary) {
  return summary.group_size < 0 ? summary.in_features : summary.group_size;
}

ModuleSummary summarize(const Module& module) {
  ModuleSummary summary = kAwqGemmReader.summarize(module);
  summary.format = "paroquant";
  const int64_t columns = summary.in_features;
  const int64_t rounds = module.outline("pairs", {DType::kI16}, 2).dim(0);
  const std::string layout = describe_layout(summary);
  module.expect("pairs", {DType::kI16}, {rounds, columns}, layout);
  module.expect("theta", kFloatTypes, {rounds, columns / 2}, layout);
  const bool flat = module.outline("channel_scales").shape().size() == 1;
  module.expect("channel_scales", kFloatTypes, flat ? Shape{columns} : Shape{1, columns}, layout);
  return summary;
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  Weight weight = kAwqGemmReader.read_tables(module, summary, threads);
  const Tensor scales = module.load("channel_scales");
  weight.before.scales = scales.reinterpret(scales.dtype(), {summary.in_features});
  weight.before.rotations = {rotation_group(summary), module.load("pairs"), module.load("theta")};
  return weight;
}

CodePlace find_codes(const Module& module) { return kAwqGemmReader.find_codes(module); }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  return kAwqGemmReader.read_codes(module, codes, threads);
}

}  // namespace paroquant_reader
}  // namespace

extern const Reader kParoQuantReader{
    paroquant_reader::summarize,
    paroquant_reader::read_tables,
    paroquant_reader::find_codes,
    paroquant_reader::read_codes,
    {"qweight", "qzeros", "scales", "channel_scales", "pairs", "theta"}};

}  // namespace bitkiln
