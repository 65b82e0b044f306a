#include "quantize/round_to_nearest.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "base/vectorized.hpp"
#include "formats/shuffle.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

constexpr float kLargestHalf = 65504;

// Below this, float16 keeps fewer than 6 bits of a scale.
constexpr float kSmallestGoodHalf = 0x1p-19F;

struct Range {
  float least = 0;
  float most = 0;
};

// Includes 0. Works on bit patterns, which a compiler can vectorize, and in which NaN is extreme.
Range range_of(std::span<const float> values) {
  int32_t most = 0;
  int32_t least = 0;
  for (const float value : values) {
    const auto bits = std::bit_cast<int32_t>(value);
    most = std::max(most, bits);
    least = std::max(least, bits ^ INT32_MIN);
  }
  return {-std::bit_cast<float>(least), std::bit_cast<float>(most)};
}

// Symmetric codes reach one step further below zero than above. Splitting that step, as GPTQ does,
// keeps every error within half a step and every scale positive.
float step_for(const Range& range, const RoundingScheme& scheme) {
  const double span = scheme.symmetric ? 2.0 * std::max(range.most, -range.least)
                                       : static_cast<double>(range.most) - range.least;
  return static_cast<float>(span / ((1 << scheme.bits) - 1));
}

// Rounding a step up keeps the extremes inside the codes' range.
float next_half_up(float step) {
  const uint16_t nearest = float_to_half(step);
  return half_to_float(half_to_float(nearest) < step ? nearest + 1 : nearest);
}

class Quantizer {
 public:
  Quantizer(const Tensor& dense, const RoundingScheme& scheme, DType scale_type)
      : dense_(dense),
        scheme_(scheme),
        columns_(dense.dim(1)),
        group_size_(scheme.group_size < 0 ? columns_ : std::min(scheme.group_size, columns_)) {
    const int64_t channels = dense.dim(0);
    weight_.in_features = columns_;
    weight_.out_features = channels;
    weight_.codes = {Element::kInteger, channels, {{columns_, scheme.bits}}, {}};
    weight_.codes.words = Tensor::zeros(DType::kU32, {channels, weight_.codes.row_words()});
    weight_.groups = ceil_div(columns_, group_size_);
    weight_.group_of = consecutive_groups(columns_, group_size_);
    weight_.zero_points = Tensor::zeros(DType::kU8, {channels, weight_.groups});
    weight_.scale.values = Tensor::zeros(scale_type, {channels, weight_.groups});
    largest_steps_.resize(channels);
  }

  void quantize(int64_t begin, int64_t end) {
    std::vector<float> row(columns_);
    std::vector<uint8_t> codes(columns_);
    Tensor& words = weight_.codes.words;
    for (int64_t channel = begin; channel < end; ++channel) {
      load_floats(dense_, channel * columns_, row);
      for (int64_t first = 0; first < columns_; first += group_size_) {
        const int64_t count = std::min(group_size_, columns_ - first);
        quantize_group(channel, first, {&row[first], static_cast<size_t>(count)}, &codes[first]);
      }
      pack_fields(codes.data(), columns_, scheme_.bits,
                  words.mutable_data<uint32_t>() + channel * words.dim(1));
    }
  }

  float largest_step() const { return std::ranges::max(largest_steps_); }
  const Weight& weight() const { return weight_; }

 private:
  void quantize_group(int64_t channel, int64_t first, std::span<const float> values,
                      uint8_t* codes) {
    const Range range = range_of(values);
    if (!std::isfinite(range.least) || !std::isfinite(range.most)) {
      const auto wrong = std::ranges::find_if(values, [](float v) { return !std::isfinite(v); });
      fail("cannot quantize a weight that is not finite: entry [{}, {}] is {}", channel,
           first + (wrong - values.begin()), *wrong);
    }
    float step = step_for(range, scheme_);
    largest_steps_[channel] = std::max(largest_steps_[channel], step);
    Tensor& scales = weight_.scale.values;
    if (scales.dtype() == DType::kF16) step = next_half_up(std::min(step, kLargestHalf));
    if (step == 0) step = 1;  // other libraries divide by it
    const int top = (1 << scheme_.bits) - 1;
    const bool centred = scheme_.symmetric || range.least == range.most;
    const int zero =
        centred ? (top + 1) / 2 : std::clamp(round_to_int(-range.least / step), 0, top);
    const int64_t entry = channel * weight_.groups + first / group_size_;
    store_float(scales.dtype(), scales.mutable_data(), entry, step);
    weight_.zero_points.mutable_data<uint8_t>()[entry] = zero;
    for (size_t i = 0; i < values.size(); ++i) {
      codes[i] = std::clamp(round_to_int(values[i] / step) + zero, 0, top);
    }
  }

  const Tensor& dense_;
  RoundingScheme scheme_;
  int64_t columns_;
  int64_t group_size_;
  Weight weight_;
  std::vector<float> largest_steps_;  // of each channel
};

void check_arguments(const Tensor& dense, const Tensor& bias, const RoundingScheme& scheme) {
  if (!is_float_matrix(dense)) {
    fail(
        "the weight is {}; expected float32, float16 or bfloat16 [out_features, in_features], "
        "each from 1 to {}",
        dense.describe(), kMaxFeatures);
  }
  if (bias && (!is_float(bias.dtype()) || bias.shape() != Shape{dense.dim(0)})) {
    fail("the bias is {}; expected float32, float16 or bfloat16 [{}]", bias.describe(),
         dense.dim(0));
  }
  check_scheme(scheme);
}

}  // namespace

void check_scheme(const RoundingScheme& scheme) {
  if (scheme.bits < 2 || scheme.bits > 8) fail("bits is {}; expected 2 to 8", scheme.bits);
  if (scheme.group_size < 1 && scheme.group_size != -1) {
    fail("group_size is {}; expected a positive number, or -1 for a whole row", scheme.group_size);
  }
}

Weight round_to_nearest(const Tensor& dense, const Tensor& bias, const RoundingScheme& scheme,
                        const Threads& threads) {
  check_arguments(dense, bias, scheme);
  Weight weight;
  for (const DType scale_type : {DType::kF16, DType::kF32}) {
    Quantizer quantizer(dense, scheme, scale_type);
    threads.for_ranges(dense.dim(0), rows_per_task(dense.dim(1)), [&](int64_t begin, int64_t end) {
      run_vectorized([&] { quantizer.quantize(begin, end); });
    });
    weight = quantizer.weight();
    const float largest = quantizer.largest_step();
    const bool fine_enough =
        largest == 0 || largest >= kSmallestGoodHalf || scheme.only_half_scales;
    if (fine_enough && largest <= kLargestHalf) break;
    if (scheme.only_half_scales) fail("the weight needs a scale of {}, beyond float16", largest);
  }
  weight.bias = bias.clone();
  collapse_uniform_zero_points(weight);
  return weight;
}

}  // namespace bitkiln
