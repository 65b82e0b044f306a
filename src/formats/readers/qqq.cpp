#include <array>

#include "formats/readers/module.hpp"
#include "formats/shuffle.hpp"

// QQQ: 4-bit weights that expand to int8, and activations rounded to int8. All three tensors are in
// the order of its GPU kernel's registers.
//
//   B          [K/16, 2N]  16 inputs by 64 outputs to each 128 words
//   s_channel  [1, N]      multiplies the int8 weight
//   s_group    [G, N]      the int8 weight is rint((code - 8) · s_group). With a single group this
//                          is empty, and the int8 weight is 16 times the code in two's complement
namespace bitkiln {
namespace {
namespace qqq_reader {

bool is_per_channel(const ModuleSummary& summary) { return summary.group_size < 0; }

ModuleSummary summarize(const Module& module) {
  const Tensor& codes = module.outline("B", kWord32Types, 2);
  if (codes.dim(0) % 4 != 0 || codes.dim(1) % 128 != 0) {
    refuse("B is {}, but QQQ has [K/16, 2N] for multiples of 64 inputs and outputs",
           codes.describe());
  }
  const int64_t columns = 16 * codes.dim(0);
  const int64_t channels = codes.dim(1) / 2;
  const int64_t group_size =
      module.settings.group_size == columns ? -1 : module.settings.group_size;
  if (group_size != -1 && (group_size != 128 || columns % 128 != 0)) {
    refuse(
        "QQQ has one group or whole groups of 128, but B has {} inputs and the config's group "
        "size is {}",
        columns, group_size);
  }
  ModuleSummary summary = summary_of("qqq", four_bits(module), group_size, channels, columns);
  const std::string layout = describe_layout(summary);
  module.expect("s_channel", {DType::kF32}, {1, channels}, layout);
  if (!is_per_channel(summary)) {
    module.expect("s_group", {DType::kF16}, {columns / group_size, channels}, layout);
  } else if (module.has("s_group") && module.outline("s_group").size() != 0) {
    module.expect("s_group", {DType::kF16}, {0}, layout);
  }
  return summary;
}

Tensor read_channel_scales(const Module& module, float factor) {
  const Tensor stored = module.load("s_channel");
  Tensor scales = Tensor::zeros(DType::kF32, {stored.size(), 1});
  for (int64_t at = 0; at < stored.size(); ++at) {
    const int64_t i = at % 32 / 8;
    const int64_t j = at % 8;
    scales.mutable_data<float>()[at / 32 * 32 + 2 * i + j / 2 * 8 + j % 2] =
        factor * stored.data<float>()[at];
  }
  return scales;
}

// Each 64 outputs are stored as a transposed 8 by 8.
Tensor read_group_scales(const Module& module, const Threads& threads) {
  const Tensor stored = module.load("s_group");
  Tensor scales = Tensor::zeros(DType::kF16, stored.shape());
  for (int64_t at = 0, count = stored.size(); at < count; ++at) {
    scales.mutable_data<uint16_t>()[at / 64 * 64 + at % 64 / 8 + at % 8 * 8] =
        stored.data<uint16_t>()[at];
  }
  return transposed(scales, threads);
}

Weight read_tables(const Module& module, const ModuleSummary& summary, const Threads& threads) {
  Weight weight = blank_weight(summary);
  weight.codes.runs.front().zero_point = 8;
  weight.before.rounds_to_int8 = true;
  // Moving a factor of 16 from the weight to its scale changes no product.
  weight.final_scale.values = read_channel_scales(module, is_per_channel(summary) ? 16 : 1);
  if (!is_per_channel(summary)) {
    weight.scale.values = read_group_scales(module, threads);
    weight.rounding = Rounding::kInt8;
  }
  return weight;
}

// Word 4t + j of a tile has inputs 4·(t%4) to 4·(t%4) + 3 of output 16j + t/4, and then the same
// inputs of the output 8 further on. kNibbleOf says where in the word each of those eight lies.
template <bool kPerChannel>
void read_tile(const uint32_t* tile, uint32_t* out, int64_t row_words) {
  constexpr std::array<int, 8> kNibbleOf =
      kPerChannel ? std::array{1, 3, 5, 7, 0, 2, 4, 6} : std::array{0, 4, 1, 5, 2, 6, 3, 7};
  std::array<uint32_t, 128> sorted{};
  for (size_t at = 0; at < sorted.size(); ++at) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) sorted[at] |= (tile[at] >> 4 * kNibbleOf[i] & 15) << 4 * i;
    if (kPerChannel) sorted[at] ^= 0x88888888;  // from two's complement to an offset of 8
  }
  for (int64_t t = 0; t < 32; t += 2) {
    for (int64_t j = 0; j < 4; ++j) {
      const uint32_t low = sorted[4 * t + j];
      const uint32_t high = sorted[4 * (t + 1) + j];
      uint32_t* word = out + (16 * j + t / 4) * row_words + t % 4 / 2;
      word[0] = (low & 0xFFFF) | high << 16;
      word[8 * row_words] = low >> 16 | (high & 0xFFFF0000);
    }
  }
}

CodePlace find_codes(const Module& /*module*/) { return {"B", 1}; }

Tensor read_codes(const Module& module, const Codes& codes, const Threads& threads) {
  const Tensor stored = module.load("B");
  const int64_t row_words = codes.row_words();
  const bool has_groups = module.has("s_group") && module.outline("s_group").size() != 0;
  const auto read = has_groups ? read_tile<false> : read_tile<true>;
  Tensor words = Tensor::zeros(DType::kU32, {codes.channels, row_words});
  threads.for_each(codes.channels / 64, [&](int64_t block) {
    for (int64_t row = 0; row < stored.dim(0); ++row) {
      read(stored.data<uint32_t>() + row * stored.dim(1) + 128 * block,
           words.mutable_data<uint32_t>() + 64 * block * row_words + 2 * row, row_words);
    }
  });
  return words;
}

}  // namespace qqq_reader
}  // namespace

extern const Reader kQqqReader{qqq_reader::summarize,
                               qqq_reader::read_tables,
                               qqq_reader::find_codes,
                               qqq_reader::read_codes,
                               {"B", "s_channel", "s_group", "workspace", "reduce_buffer"}};

}  // namespace bitkiln
