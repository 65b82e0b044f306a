#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "base/vectorized.hpp"
#include "formats/planes.hpp"
#include "formats/shuffle.hpp"
#include "formats/writers/gptq.hpp"
#include "weight/float_rows.hpp"

#ifdef BITKILN_AVX2
#include <immintrin.h>
#endif

namespace bitkiln {
namespace {

constexpr int64_t kChannelsPerTask = 32;  // two cache lines of each row of qweight
constexpr int64_t kRun = 32;              // inputs that are rounded at once
constexpr int64_t kRowsAhead = 8;

struct Step {
  float offset;
  float divisor;

  float quotient(float weight) const { return (weight + offset) / divisor; }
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

  // A row of plain fields for each channel. Spare words keep the rows in different cache sets.
  Tensor pack(int64_t begin, int64_t end) const {
    const std::vector<Step> steps = steps_of(begin, end);
    Tensor words =
        Tensor::zeros(DType::kU32, {end - begin, (ceil_div(columns_, kRun) + 4) * inputs_.bits});
    std::vector<float> row(group_of_.size());
    std::vector<uint8_t> codes(group_of_.size());
    for (int64_t channel = begin; channel < end; ++channel) {
      load_floats(inputs_.weight, channel * columns_, std::span(row).first(columns_));
      const Step* row_steps = &steps[(channel - begin) * groups_];
      if (!round(row.data(), row_steps, codes.data())) refuse_nan(channel, row.data(), row_steps);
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

  // False if a quotient is NaN.
  bool round(const float* row, const Step* steps, uint8_t* codes) const {
#ifdef BITKILN_AVX2
    if (has_avx2()) return round_with_avx2(row, steps, codes);
#endif
    const auto top = static_cast<float>((1 << inputs_.bits) - 1);
    bool has_nan = false;
    for (int64_t k = 0; k < columns_; ++k) {
      const float quotient = steps[group_of_[k]].quotient(row[k]);
      has_nan |= std::isnan(quotient);
      codes[k] = round_to_int(std::clamp(quotient, 0.0F, top));
    }
    return !has_nan;
  }

#ifdef BITKILN_AVX2
  [[BITKILN_AVX2]] bool round_with_avx2(const float* row, const Step* steps, uint8_t* codes) const {
    const __m256 top = _mm256_set1_ps(static_cast<float>((1 << inputs_.bits) - 1));
    const int32_t* group_of = group_of_.data();
    __m256 has_nan = _mm256_setzero_ps();
    for (const uint8_t in_one_group : run_is_in_one_group_) {
      __m256 offsets = _mm256_set1_ps(steps[*group_of].offset);
      __m256 divisors = _mm256_set1_ps(steps[*group_of].divisor);
      __m256i whole[4];
      for (int64_t i = 0; i < 4; ++i, row += 8, group_of += 8) {
        if (in_one_group == 0) {
          // Loading pairs and sorting them is quicker than two gathers.
          const __m256 first =
              _mm256_set_m128(load_steps(steps, group_of + 4), load_steps(steps, group_of));
          const __m256 second =
              _mm256_set_m128(load_steps(steps, group_of + 6), load_steps(steps, group_of + 2));
          offsets = _mm256_shuffle_ps(first, second, 0x88);
          divisors = _mm256_shuffle_ps(first, second, 0xDD);
        }
        const __m256 quotients =
            _mm256_div_ps(_mm256_add_ps(_mm256_loadu_ps(row), offsets), divisors);
        has_nan = _mm256_or_ps(has_nan, _mm256_cmp_ps(quotients, quotients, _CMP_UNORD_Q));
        whole[i] = _mm256_cvtps_epi32(_mm256_min_ps(quotients, top));
      }
      // Packing saturates, which is the clamp at 0.
      const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                                _mm256_packs_epi32(whole[2], whole[3]));
      _mm256_storeu_si256(
          reinterpret_cast<__m256i*>(codes),
          _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
      codes += kRun;
    }
    return _mm256_movemask_ps(has_nan) == 0;
  }

  // The steps of two inputs.
  static __m128 load_steps(const Step* steps, const int32_t* groups) {
    const __m128i low = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(steps + groups[0]));
    return _mm_loadh_pi(_mm_castsi128_ps(low), reinterpret_cast<const __m64*>(steps + groups[1]));
  }
#endif

  // Finds nothing if the NaN came from the padding alone.
  void refuse_nan(int64_t channel, const float* row, const Step* steps) const {
    for (int64_t k = 0; k < columns_; ++k) {
      if (!std::isnan(steps[group_of_[k]].quotient(row[k]))) continue;
      fail("weight[{}, {}] is {} and scales[{}, {}] is {}, which gives NaN", channel, k, row[k],
           group_of_[k], channel, inputs_.scales.float_at(group_of_[k] * channels_ + channel));
    }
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
  const int64_t rows = pack_gptq_outlines(inputs).at("qweight").dim(0);
  const auto as_stored = [&](const Tensor& words) {
    return inputs.planar ? planes_from_fields(words, inputs.bits, one_thread()) : words;
  };
  const Tensor zero_points = checked_zero_points(inputs.zeros, inputs.bits, threads);
  const Packer packer(inputs, zero_points);
  const int64_t channels = inputs.weight.dim(0);
  threads.for_ranges(channels, kChannelsPerTask, [&](int64_t begin, int64_t end) {
    const Tensor words = as_stored(packer.pack(begin, end));
    const auto* source = words.data<uint32_t>();
    const int64_t stride = words.dim(1);
    for (int64_t row = 0; row < rows; ++row) {
      uint32_t* out = qweight + row * channels + begin;
      for (int64_t i = 0; i < end - begin; i += 16)
        __builtin_prefetch(out + kRowsAhead * channels + i, 1);
      for (int64_t i = 0; i < end - begin; ++i) out[i] = source[i * stride + row];
    }
  });
  const Tensor words = as_stored(packed_fields(zero_points, inputs.bits, threads));
  std::memcpy(qzeros, words.data(), words.bytes());
}

}  // namespace bitkiln
