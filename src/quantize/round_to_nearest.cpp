#include "quantize/round_to_nearest.hpp"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "base/vectorized.hpp"
#include "formats/shuffle.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

Weight assembled(Tensor words, int64_t columns, Grids grids, const RoundingScheme& scheme) {
  Weight weight;
  weight.in_features = columns;
  weight.out_features = words.dim(0);
  weight.codes.channels = weight.out_features;
  weight.codes.runs = {{columns, scheme.bits}};
  weight.codes.words = std::move(words);
  weight.groups = ceil_div(columns, group_size_of(scheme, columns));
  weight.group_of = consecutive_groups(columns, group_size_of(scheme, columns));
  weight.zero_points = std::move(grids.zero_points);
  weight.scale.values = std::move(grids.scales);
  validate(weight);
  collapse_uniform_zero_points(weight);
  return weight;
}

void round_channels(const Tensor& dense, const Grids& grids, const RoundingScheme& scheme,
                    int64_t begin, int64_t end, Tensor& words) {
  const int64_t columns = dense.dim(1);
  const int64_t group_size = group_size_of(scheme, columns);
  const int top = (1 << scheme.bits) - 1;
  std::vector<float> row(columns);
  std::vector<float> scales(grids.scales.dim(1));
  std::vector<uint8_t> codes(columns);
  for (int64_t channel = begin; channel < end; ++channel) {
    load_floats(dense, channel * columns, row);
    load_floats(grids.scales, channel * std::ssize(scales), scales);
    const uint8_t* zeros = grids.zero_points.data<uint8_t>() + channel * std::ssize(scales);
    for (int64_t group = 0, first = 0; first < columns; ++group, first += group_size) {
      const auto values = std::span(row).subspan(first, std::min(group_size, columns - first));
      std::ranges::transform(values, &codes[first],
                             [scale = scales[group], zero = int{zeros[group]}, top](float value) {
                               return std::clamp(round_to_int(value / scale) + zero, 0, top);
                             });
    }
    pack_fields(codes.data(), columns, scheme.bits,
                words.mutable_data<uint32_t>() + channel * words.dim(1));
  }
}

Tensor narrowest(const Tensor& scales) {
  if (scales.dtype() != DType::kF32) return scales;
  Tensor halves = Tensor::zeros(DType::kF16, scales.shape());
  store_floats(std::span(scales.data<float>(), scales.size()), DType::kF16, halves.mutable_data());
  return halves.to_float() == scales ? halves : scales;
}

}  // namespace

Weight round_to_nearest(const Tensor& dense, const Tensor& bias, const RoundingScheme& scheme,
                        const Threads& threads) {
  const Grids grids = choose_grids(dense, {}, scheme, threads);
  const int64_t channels = dense.dim(0);
  const int64_t columns = dense.dim(1);
  if (bias && (!is_float(bias.dtype()) || bias.shape() != Shape{channels})) {
    fail("the bias is {}; expected float32, float16 or bfloat16 [{}]", bias.describe(), channels);
  }
  Tensor words = Tensor::zeros(DType::kU32, {channels, ceil_div(columns * scheme.bits, 32)});
  threads.for_ranges(channels, rows_per_task(columns), [&](int64_t begin, int64_t end) {
    run_vectorized([&] { round_channels(dense, grids, scheme, begin, end, words); });
  });
  Weight weight = assembled(words, columns, grids, scheme);
  weight.bias = bias.clone();
  return weight;
}

Weight weight_of_codes(const Tensor& codes, Grids grids, const RoundingScheme& scheme,
                       const Threads& threads) {
  check_scheme(scheme);
  if (codes.dtype() != DType::kU8 || codes.shape().size() != 2 || codes.size() == 0) {
    fail("the codes are {}; expected a matrix of uint8", codes.describe());
  }
  grids.scales = narrowest(grids.scales);
  return assembled(packed_fields(codes, scheme.bits, threads), codes.dim(1), std::move(grids),
                   scheme);
}

}  // namespace bitkiln
