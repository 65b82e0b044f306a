#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/vectorized.hpp"
#include "formats/float_rows.hpp"
#include "formats/layout.hpp"
#include "formats/planes.hpp"
#include "formats/writers/gptq.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kChannelsPerTask = 32;  // two cache lines of each row of qweight
constexpr int64_t kRun = 32;              // inputs that are rounded at once

struct Step {
  float offset;
  float divisor;
};

bool is_integer(DType dtype) { return dtype >= DType::kU8 && dtype <= DType::kI64; }

// Padded to whole runs.
std::vector<int32_t> groups_of_inputs(const Tensor& g_idx, int64_t groups) {
  std::vector<int32_t> group_of;
  for (int64_t k = 0; k < g_idx.size(); ++k) {
    const int64_t group = g_idx.integer_at(k);
    if (group < -groups || group >= groups) {
      fail("g_idx[{}] is {}, outside the {} groups of scales", k, group, groups);
    }
    group_of.push_back(static_cast<int32_t>(group < 0 ? group + groups : group));
  }
  group_of.resize(round_up(g_idx.size(), kRun), group_of.back());
  return group_of;
}

Tensor checked_zero_points(const Tensor& zeros, int bits, const Threads& threads) {
  Tensor bytes = Tensor::zeros(DType::kU8, zeros.shape());
  const int64_t channels = zeros.dim(1);
  const int top = (1 << bits) - 1;
  const bool common_type = zeros.dtype() == DType::kI32;
  threads.for_each(zeros.dim(0), [&, channels, top, common_type](int64_t group) {
    auto* out = bytes.mutable_data<uint8_t>();
    for (int64_t i = group * channels; i < (group + 1) * channels; ++i) {
      const float zero =
          common_type ? static_cast<float>(zeros.data<int32_t>()[i]) : zeros.float_at(i);
      const int whole = round_to_int(zero);
      if (whole < 0 || whole > top || static_cast<float>(whole) != zero) {
        fail("zeros[{}, {}] is {}; expected a whole number from 0 to {}", group, i % channels, zero,
             top);
      }
      out[i] = whole;
    }
  });
  return bytes;
}

class Packer {
 public:
  Packer(const PackGptqInputs& inputs, const Tensor& zero_points)
      : inputs_(inputs),
        zero_points_(zero_points),
        channels_(inputs.weight.dim(0)),
        columns_(inputs.weight.dim(1)),
        groups_(inputs.scales.dim(0)),
        group_of_(groups_of_inputs(inputs.g_idx, groups_)) {
    for (auto run = group_of_.begin(); run != group_of_.end(); run += kRun) {
      run_is_in_one_group_.push_back(std::equal(run + 1, run + kRun, run) ? 1 : 0);
    }
  }

  // uint32 [end - begin, words] of plain fields.
  Tensor pack(int64_t begin, int64_t end) const {
    const std::vector<Step> steps = steps_of(begin, end);
    Tensor words = Tensor::zeros(DType::kU32, {end - begin, ceil_div(columns_ * inputs_.bits, 32)});
    std::vector<float> row(group_of_.size());
    std::vector<uint8_t> codes(group_of_.size());
    for (int64_t channel = begin; channel < end; ++channel) {
      load_floats(inputs_.weight, channel * columns_, std::span(row).first(columns_));
      std::fill(row.begin() + columns_, row.end(), 0.0F);
      divide(row.data(), &steps[(channel - begin) * groups_]);
      if (!round(std::span(row).first(columns_), codes.data())) refuse_nan(channel, row);
      pack_fields(codes.data(), columns_, inputs_.bits,
                  words.mutable_data<uint32_t>() + (channel - begin) * words.dim(1));
    }
    return words;
  }

 private:
  // [end - begin, groups]
  std::vector<Step> steps_of(int64_t begin, int64_t end) const {
    std::vector<Step> steps((end - begin) * groups_);
    std::vector<float> scales(end - begin);
    for (int64_t group = 0; group < groups_; ++group) {
      load_floats(inputs_.scales, group * channels_ + begin, scales);
      const uint8_t* zeros = zero_points_.data<uint8_t>() + group * channels_ + begin;
      for (int64_t i = 0; i < end - begin; ++i) {
        steps[i * groups_ + group] = {static_cast<float>(zeros[i]) * scales[i],
                                      scales[i] == 0 ? 1e-6F : scales[i]};
      }
    }
    return steps;
  }

  void divide(float* __restrict row, const Step* __restrict steps) const {
    const int32_t* group_of = group_of_.data();
    for (const uint8_t in_one_group : run_is_in_one_group_) {
      if (in_one_group != 0) {
        const Step step = steps[*group_of];
        for (int64_t i = 0; i < kRun; ++i) row[i] = (row[i] + step.offset) / step.divisor;
      } else {
        std::array<Step, kRun> gathered;
        for (int64_t i = 0; i < kRun; ++i) gathered[i] = steps[group_of[i]];
        for (int64_t i = 0; i < kRun; ++i)
          row[i] = (row[i] + gathered[i].offset) / gathered[i].divisor;
      }
      row += kRun;
      group_of += kRun;
    }
  }

  // Clamps bit patterns, whose order is the numbers' from 0 up. False if there is a NaN.
  bool round(std::span<const float> quotients, uint8_t* __restrict codes) const {
    constexpr int32_t kInfinity = 0x7F800000;
    const auto top = std::bit_cast<int32_t>(static_cast<float>((1 << inputs_.bits) - 1));
    int32_t largest = 0;
    for (size_t i = 0; i < quotients.size(); ++i) {
      const auto bits = std::bit_cast<int32_t>(quotients[i]);
      largest = std::max(largest, bits & INT32_MAX);
      codes[i] = round_to_int(std::bit_cast<float>(std::min(std::max(bits, 0), top)));
    }
    return largest <= kInfinity;
  }

  [[noreturn, gnu::noinline]] void refuse_nan(int64_t channel,
                                              const std::vector<float>& row) const {
    const int64_t k =
        std::ranges::find_if(row, [](float v) { return std::isnan(v); }) - row.begin();
    fail("weight[{}, {}] is {} and scales[{}, {}] is {}, which gives NaN", channel, k,
         inputs_.weight.float_at(channel * columns_ + k), group_of_[k], channel,
         inputs_.scales.float_at(group_of_[k] * channels_ + channel));
  }

  const PackGptqInputs& inputs_;
  const Tensor& zero_points_;
  int64_t channels_;
  int64_t columns_;
  int64_t groups_;
  std::vector<int32_t> group_of_;
  std::vector<uint8_t> run_is_in_one_group_;
};

}  // namespace

TensorMap pack_gptq_outlines(const PackGptqInputs& inputs) {
  const auto& [weight, scales, zeros, g_idx, bits, planar] = inputs;
  if (bits < 2 || bits > 8) fail("bits is {}; expected 2 to 8", bits);
  if (bits >= 5 && bits <= 7 && !planar) fail("{} bits exist only in the planar layout", bits);
  if (!is_float_matrix(weight)) {
    fail("weight is {}; expected float32, float16 or bfloat16 [N, K]", weight.describe());
  }
  const int64_t channels = weight.dim(0);
  const int64_t columns = weight.dim(1);
  if (!is_float_matrix(scales) || scales.dim(1) != channels) {
    fail("scales is {}; expected float32, float16 or bfloat16 [G, {}]", scales.describe(),
         channels);
  }
  if (zeros.shape() != scales.shape() || !(is_integer(zeros.dtype()) || is_float(zeros.dtype()))) {
    fail("zeros is {}; expected integers {}", zeros.describe(), describe(scales.shape()));
  }
  if (g_idx.shape() != Shape{columns} || !is_integer(g_idx.dtype())) {
    fail("g_idx is {}; expected integers [{}]", g_idx.describe(), columns);
  }
  if (has_several_planes(bits) && !fills_gptq_words(columns, channels, bits)) {
    fail("weight is {}, but {} bits need multiples of 32 inputs and outputs", weight.describe(),
         bits);
  }
  return gptq_outlines(columns, channels, bits, scales.dim(0), scales.dtype());
}

void pack_gptq(const PackGptqInputs& inputs, uint32_t* qweight, uint32_t* qzeros,
               const Threads& threads) {
  pack_gptq_outlines(inputs);
  const auto as_stored = [&](const Tensor& words) {
    return inputs.planar ? planes_from_fields(words, inputs.bits, one_thread()) : words;
  };
  const Tensor zero_points = checked_zero_points(inputs.zeros, inputs.bits, threads);
  const Packer packer(inputs, zero_points);
  const int64_t channels = inputs.weight.dim(0);
  threads.for_ranges(channels, kChannelsPerTask, [&](int64_t begin, int64_t end) {
    Tensor words;
    run_vectorized([&] { words = packer.pack(begin, end); });
    words = transposed(as_stored(words), one_thread());
    for (int64_t row = 0; row < words.dim(0); ++row) {
      std::copy_n(words.data<uint32_t>() + row * (end - begin), end - begin,
                  qweight + row * channels + begin);
    }
  });
  const Tensor words = as_stored(packed_fields(zero_points, inputs.bits, threads));
  std::memcpy(qzeros, words.data(), words.bytes());
}

}  // namespace bitkiln
