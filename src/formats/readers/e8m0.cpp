#include <algorithm>
#include <cmath>

#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// FP8's layout with weights of the type e8m0, which are positive powers of two. No 16-bit float has
// their range, so they are read as e5m2, and a power of two moves from each row's group of them
// into its scale. That keeps the 32 largest powers. Smaller ones become 0, as does code 0 (2^-127),
// which is what a cast makes of 0.
namespace bitkiln {

extern const Reader kFp8Reader;

namespace {
namespace e8m0_reader {

constexpr int kBias = 127;
constexpr int kNan = 255;
constexpr int kTopPower = 15;  // of e5m2, whose least is -16

// The same module, but for the type of its codes.
Module as_e5m2(Module module) {
  Tensor& outline = module.tensors.at("weight").outline;
  outline = Tensor::outline(DType::kE5M2, outline.shape());
  module.settings.float_label.clear();
  return module;
}

ModuleSummary summarize(const Module& module) {
  ModuleSummary summary = kFp8Reader.summarize(as_e5m2(module));
  summary.format = "fp8-e8m0";
  return summary;
}

// Calls visit(channel, group, its first code's index, its end, its largest code).
template <class Visit>
void for_each_group(const Module& module, const Tensor& codes, const Threads& threads,
                    const Visit& visit) {
  const int64_t columns = codes.dim(1);
  const int64_t stated = summarize(module).group_size;
  const int64_t size = stated < 0 ? columns : stated;
  threads.for_ranges(codes.dim(0), rows_per_task(columns), [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      for (int64_t column = 0; column < columns; column += size) {
        const int64_t first = channel * columns + column;
        const int64_t last = first + std::min(size, columns - column);
        const int top =
            *std::max_element(codes.data<uint8_t>() + first, codes.data<uint8_t>() + last);
        if (top == kNan) refuse("the e8m0 weights of output {} hold a NaN", channel);
        visit(channel, column / size, first, last, top);
      }
    }
  });
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  Weight weight = kFp8Reader.read_tables(as_e5m2(module), summary, threads);
  const ScaleTable stored = weight.scale;
  Tensor scales = Tensor::zeros(DType::kF32, {summary.out_features, weight.groups});
  const auto fold = [&](int64_t channel, int64_t group, int64_t, int64_t, int top) {
    const float scale = stored.at(channel, group);
    const int power = top == 0 ? 0 : top - kBias - kTopPower;
    const float folded = std::ldexp(scale, stored.divides ? -power : power);
    if (std::isnormal(scale) && !std::isnormal(folded)) {
      refuse("the e8m0 weights of output {}, with their scale, are beyond float32's range",
             channel);
    }
    scales.mutable_data<float>()[channel * weight.groups + group] = folded;
  };
  for_each_group(module, module.load("weight"), threads, fold);
  weight.scale = {.values = scales, .divides = stored.divides};
  return weight;
}

// The e5m2 code of 2^(kTopPower - below). The last two are subnormal.
uint8_t code_of_power(int below) {
  constexpr int kTopExponent = 30;
  return below < kTopExponent ? (kTopExponent - below) << 2 : below < 32 ? 32 - below : 0;
}

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Tensor stored = module.load("weight");
  Tensor bytes = Tensor::zeros(DType::kU8, stored.shape());
  const auto convert = [&](int64_t, int64_t, int64_t first, int64_t last, int top) {
    std::transform(stored.data<uint8_t>() + first, stored.data<uint8_t>() + last,
                   bytes.mutable_data<uint8_t>() + first,
                   [top](int code) { return code == 0 ? 0 : code_of_power(top - code); });
  };
  for_each_group(module, stored, threads, convert);
  return word_rows(bytes, 8 * codes.columns(), threads);
}

}  // namespace e8m0_reader
}  // namespace

extern const Reader kE8m0Reader{e8m0_reader::summarize,
                                e8m0_reader::read_tables,
                                nullptr,
                                e8m0_reader::read_codes,
                                {"weight", "weight_scale_inv", "weight_scale", "scale"}};

}  // namespace bitkiln
