#include "quantize/grid_search.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "base/vectorized.hpp"
#include "formats/shuffle.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln {
namespace {

constexpr float kLargestHalf = 65504;
constexpr float kSmallestNormalHalf = 0x1p-14F;

// Below this, float16 keeps fewer than 6 bits of a scale.
constexpr float kSmallestGoodHalf = 0x1p-19F;

// Each lane of a vector tries one grid, so the sums have the same order on every instruction set.
constexpr int kLanes = 8;
constexpr int kTrials = 2 * kLanes;
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

// How many steps beyond the last code a trial puts the group's extremes. On SmolLM2, a narrower
// range of trials gave a worse model, and so did counting the errors of large weights for more.
constexpr float kFirstOvershoot = -1;
constexpr float kOvershootStep = 0.125F;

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

struct Grid {
  float scale = 0;
  float zero = 0;
};

// Rounds a group to each trial's codes, then fits the scale to those codes by least squares.
class GroupSearch {
 public:
  GroupSearch(const RoundingScheme& scheme, int64_t group_size)
      : is_symmetric_(scheme.symmetric),
        top_(static_cast<float>((1 << scheme.bits) - 1)),
        values_(group_size) {}

  Grid run(std::span<const float> values, const Range& range, std::span<const float> importance) {
    const float largest = std::max(range.most, -range.least);
    if (largest == 0) return {0, middle()};
    for (size_t i = 0; i < values.size(); ++i) values_[i] = values[i] / largest;
    least_error_ = INFINITY;
    for (int first = 0; first < kTrials; first += kLanes) {
      try_grids(first, {range.least / largest, range.most / largest}, importance);
    }
    return {best_.scale * largest, best_.zero};
  }

 private:
  float middle() const { return (top_ + 1) / 2; }

  void try_grids(int first_trial, const Range& range, std::span<const float> importance) {
    constexpr float kUnitInLastPlace = 0x1.8p23F;  // adding it rounds to an integer
    constexpr Lanes kIndices{0, 1, 2, 3, 4, 5, 6, 7};
    const Lanes overshoot =
        kFirstOvershoot + kOvershootStep * (kIndices + static_cast<float>(first_trial));
    // Symmetric trials send the largest weight to the negative end, which has the extra code.
    Lanes steps = (middle() + overshoot) * (range.most > -range.least ? -1.0F : 1.0F);
    Lanes zero = Lanes{} + middle();
    if (!is_symmetric_) {
      steps = (top_ + overshoot) / (range.most - range.least);
      zero = -range.least * steps - overshoot / 2 + kUnitInLastPlace - kUnitInLastPlace;
      zero = zero < 0 ? Lanes{} : zero;
      zero = zero > top_ ? Lanes{} + top_ : zero;
    }
    const Lanes lowest = -zero;
    const Lanes highest = top_ - zero;
    Lanes misses{};
    Lanes products{};
    Lanes squares{};
    for (size_t i = 0; i < importance.size(); ++i) {
      const Lanes exact = steps * values_[i];
      Lanes code = exact > lowest ? exact : lowest;
      code = (code < highest ? code : highest) + kUnitInLastPlace - kUnitInLastPlace;
      const Lanes miss = exact - code;
      const Lanes weighted = code * importance[i];
      misses += miss * miss * importance[i];
      products += miss * weighted;
      squares += code * weighted;
    }
    const Lanes stretch = products / squares;
    const Lanes errors = (misses - stretch * products) / (steps * steps);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (errors[lane] < least_error_) {
        least_error_ = errors[lane];
        best_ = {(1 + stretch[lane]) / steps[lane], zero[lane]};
      }
    }
  }

  bool is_symmetric_;
  float top_;
  std::vector<float> values_;  // over the largest, so that no square overflows
  Grid best_;
  float least_error_ = 0;
};

void search_channels(const Tensor& dense, std::span<const float> importance,
                     const RoundingScheme& scheme, int64_t begin, int64_t end, Grids& grids) {
  const int64_t columns = dense.dim(1);
  const int64_t group_size = group_size_of(scheme, columns);
  GroupSearch search(scheme, group_size);
  std::vector<float> row(columns);
  int64_t entry = begin * grids.scales.dim(1);
  for (int64_t channel = begin; channel < end; ++channel) {
    load_floats(dense, channel * columns, row);
    for (int64_t first = 0; first < columns; first += group_size, ++entry) {
      const auto values = std::span(row).subspan(first, std::min(group_size, columns - first));
      const Range range = range_of(values);
      if (!std::isfinite(range.least) || !std::isfinite(range.most)) {
        const auto wrong = std::ranges::find_if(values, [](float v) { return !std::isfinite(v); });
        fail("cannot quantize a weight that is not finite: entry [{}, {}] is {}", channel,
             first + (wrong - values.begin()), *wrong);
      }
      const Grid grid = search.run(values, range, importance.subspan(first, values.size()));
      grids.scales.mutable_data<float>()[entry] = grid.scale;
      grids.zero_points.mutable_data<uint8_t>()[entry] = static_cast<uint8_t>(grid.zero);
    }
  }
}

// A subnormal is so coarse that the nearest could cut off much of the group's range.
uint16_t half_scale(float scale) {
  const uint16_t nearest = float_to_half(scale);
  const float magnitude = std::fabs(scale);
  const bool is_short = std::fabs(half_to_float(nearest)) < magnitude;
  return magnitude < kSmallestNormalHalf && is_short ? nearest + 1 : nearest;
}

Tensor stored_scales(Tensor scales, const RoundingScheme& scheme) {
  const std::span values(scales.mutable_data<float>(), scales.size());
  const Range range = range_of(values);
  const float largest = std::max(range.most, -range.least);
  std::ranges::replace(values, 0.0F, 1.0F);  // other libraries divide by a scale
  const bool is_too_small = largest != 0 && largest < kSmallestGoodHalf;
  if (!scheme.only_half_scales && (is_too_small || largest > kLargestHalf)) return scales;
  if (largest > kLargestHalf) fail("the weight needs a scale of {}, beyond float16", largest);
  Tensor halves = Tensor::zeros(DType::kF16, scales.shape());
  std::ranges::transform(values, halves.mutable_data<uint16_t>(), half_scale);
  return halves;
}

}  // namespace

void check_scheme(const RoundingScheme& scheme) {
  if (scheme.bits < 2 || scheme.bits > 8) fail("bits is {}; expected 2 to 8", scheme.bits);
  if (scheme.group_size < 1 && scheme.group_size != -1) {
    fail("group_size is {}; expected a positive number, or -1 for a whole row", scheme.group_size);
  }
}

int64_t group_size_of(const RoundingScheme& scheme, int64_t columns) {
  return scheme.group_size < 0 ? columns : std::min(scheme.group_size, columns);
}

Grids choose_grids(const Tensor& dense, std::span<const float> importance,
                   const RoundingScheme& scheme, const Threads& threads) {
  if (!is_float_matrix(dense)) {
    fail(
        "the weight is {}; expected float32, float16 or bfloat16 [out_features, in_features], "
        "each from 1 to {}",
        dense.describe(), kMaxFeatures);
  }
  check_scheme(scheme);
  const int64_t columns = dense.dim(1);
  const auto is_usable = [](float factor) { return factor > 0 && std::isfinite(factor); };
  const std::vector<float> equal(columns, 1);
  if (importance.empty()) importance = equal;
  if (std::ssize(importance) != columns || !std::ranges::all_of(importance, is_usable)) {
    fail("the importance must be a positive number for each of {} columns", columns);
  }
  const Shape shape{dense.dim(0), ceil_div(columns, group_size_of(scheme, columns))};
  Grids grids{Tensor::zeros(DType::kF32, shape), Tensor::zeros(DType::kU8, shape)};
  threads.for_ranges(dense.dim(0), rows_per_task(4 * columns), [&](int64_t begin, int64_t end) {
    run_vectorized([&] { search_channels(dense, importance, scheme, begin, end, grids); });
  });
  grids.scales = stored_scales(grids.scales, scheme);
  return grids;
}

}  // namespace bitkiln
