#include "support/random_weight.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <span>

#include "base/arithmetic.hpp"
#include "base/error.hpp"

namespace bitkiln::testing {

Weight random_weight(const IntegerWeightSpec& spec, uint64_t seed) {
  std::mt19937_64 random(seed);
  const int64_t columns = spec.in_features;
  const int64_t channels = spec.out_features;
  Weight weight;
  weight.in_features = columns;
  weight.out_features = channels;
  weight.codes.channels = channels;
  weight.codes.runs = {{columns, spec.bits, spec.symmetric ? 1 << (spec.bits - 1) : 0}};
  const int64_t row_words = weight.codes.row_words();
  weight.codes.words = Tensor::zeros(DType::kU32, {channels, row_words});
  auto* words = weight.codes.words.mutable_data<uint32_t>();
  std::generate_n(words, channels * row_words, std::ref(random));
  const int64_t spare_bits = row_words * 32 - columns * spec.bits;
  for (int64_t n = 1; n <= channels; ++n) words[n * row_words - 1] >>= spare_bits;

  weight.groups = ceil_div(columns, spec.group_size);
  weight.group_of = consecutive_groups(columns, spec.group_size);
  auto* group_of = weight.group_of.mutable_data<int32_t>();
  if (spec.act_order) std::shuffle(group_of, group_of + columns, random);

  const Shape per_group{channels, weight.groups};
  weight.scale.values = Tensor::zeros(spec.scale_dtype, per_group);
  const float typical = std::ldexp(3.0F, -spec.bits) / std::sqrt(static_cast<float>(columns));
  std::uniform_real_distribution<float> magnitude(0.5F * typical, 1.5F * typical);
  for (int64_t i = 0; i < channels * weight.groups; ++i) {
    const float scale = magnitude(random);
    store_float(spec.scale_dtype, weight.scale.values.mutable_data(), i,
                random() % 2 == 0 ? scale : -scale);
  }
  if (!spec.symmetric) {
    weight.zero_points = Tensor::zeros(DType::kU8, per_group);
    std::generate_n(weight.zero_points.mutable_data<uint8_t>(), channels * weight.groups,
                    [&] { return random() % (1U << spec.bits); });
  }
  if (spec.bias) weight.bias = random_normal(DType::kF16, {channels}, seed + 1);
  validate(weight);
  return weight;
}

Weight random_weight_of(Element element, const IntegerWeightSpec& spec) {
  Weight weight = random_weight(spec);
  weight.codes.element = element;
  weight.codes.runs[0].zero_point = is_condensed(element) ? 1 : 0;
  if (is_condensed(element)) {
    Tensor& words = weight.codes.words;
    for (uint32_t& word : std::span(words.mutable_data<uint32_t>(), words.size()))
      word &= element == Element::kBinary ? 0xAAAAAAAA : ~(word >> 1 & 0x55555555);
  }
  if (has_half_bit(element)) {
    Tensor& words = weight.codes.words;
    words = Tensor::zeros(DType::kU32, {weight.codes.channels, weight.codes.row_words()});
    std::generate_n(words.mutable_data<uint32_t>(), words.size(), std::mt19937(5));
  }
  if (spec.bits == 8 && !is_trellis(element)) {
    auto* codes = weight.codes.words.mutable_data<uint8_t>();
    for (int64_t i = 0, size = weight.codes.words.bytes(); i < size; ++i) {
      if (!std::isfinite(minifloat_to_float(minifloat_type(element), codes[i]))) codes[i] = 1;
    }
  }
  validate(weight);
  return weight;
}

Weight random_mixed_weight(const std::vector<CodeRun>& runs, int64_t out_features) {
  int64_t columns = 0;
  for (const CodeRun& run : runs) columns += run.columns;
  Weight weight = random_weight({columns, out_features, 1, 32});
  weight.codes.runs = runs;
  weight.codes.words = Tensor::zeros(DType::kU32, {out_features, weight.codes.row_words()});
  std::generate_n(weight.codes.words.mutable_data<uint32_t>(), weight.codes.words.size(),
                  std::mt19937(5));
  weight.scale.values = random_bytes(DType::kU8, {out_features, weight.groups}, 0, 15);
  weight.scale.encoding = ScaleEncoding::kSquared;
  weight.outer_scale = {Tensor::zeros(DType::kF16, {1, weight.groups}), out_features};
  for (int64_t i = 0; i < weight.groups; ++i) {
    store_float(DType::kF16, weight.outer_scale.values.mutable_data(), i,
                1e-5F * static_cast<float>(3 + i % 7));
  }
  weight.rounding = Rounding::kHalf;
  validate(weight);
  return weight;
}

PairRotations random_rotations(int64_t columns, int64_t group, int64_t rounds) {
  std::mt19937 random(5);
  Tensor pairs = Tensor::zeros(DType::kI16, {rounds, columns});
  for (int64_t first = 0; first < pairs.size(); first += group) {
    int16_t* own = pairs.mutable_data<int16_t>() + first;
    std::iota(own, own + group, 0);
    std::shuffle(own, own + group, random);
  }
  return {group, pairs, random_normal(DType::kF16, {rounds, columns / 2})};
}

Tensor random_bytes(DType dtype, Shape shape, int least, int most) {
  std::mt19937 random(3);
  Tensor tensor = Tensor::zeros(dtype, std::move(shape));
  std::generate_n(tensor.mutable_data<uint8_t>(), tensor.size(),
                  [&] { return least + random() % (most - least + 1); });
  return tensor;
}

Tensor random_normal(DType dtype, Shape shape, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  Tensor tensor = Tensor::zeros(dtype, std::move(shape));
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) {
    store_float(dtype, tensor.mutable_data(), i, normal(random));
  }
  return tensor;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  if (actual.size() != expected.size()) {
    fail("cannot compare {} with {}", actual.describe(), expected.describe());
  }
  double error = 0;
  double largest = 0;
  for (int64_t i = 0, size = actual.size(); i < size; ++i) {
    const double difference = std::fabs(double{actual.float_at(i)} - expected.float_at(i));
    if (std::isnan(difference)) return std::numeric_limits<double>::infinity();
    error = std::max(error, difference);
    largest = std::max<double>(largest, std::fabs(expected.float_at(i)));
  }
  return error == 0 ? 0 : error / largest;
}

double tolerance(DType dtype) { return dtype == DType::kBF16 ? 1e-2 : 2e-3; }

}  // namespace bitkiln::testing
