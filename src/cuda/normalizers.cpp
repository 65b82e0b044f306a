#include "cuda/normalizers.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <limits>

#include "cuda/kernels/record.hpp"

namespace bitkiln::cuda {
namespace {

// Of the magnitudes of a channel's scales that are finite and not zero.
struct ScaleRange {
  float least = std::numeric_limits<float>::infinity();
  float most = 0;
};

ScaleRange scale_range(const Matrix& matrix, int64_t channel) {
  ScaleRange range;
  const int64_t units = matrix.scales.dim(1);
  for (int64_t unit = 0; unit < units; ++unit) {
    const float magnitude = std::fabs(matrix.scales.float_at(channel * units + unit));
    if (magnitude == 0 || !std::isfinite(magnitude)) continue;
    range = {std::min(range.least, magnitude), std::max(range.most, magnitude)};
  }
  return range;
}

}  // namespace

std::vector<float> normalizers_of(const Matrix& matrix, const Threads& threads) {
  std::vector<float> normalizers(matrix.format.channels, 1.0F);
  if (matrix.format.scales == ScaleKind::kSquared) return normalizers;
  std::atomic<bool> foldable = true;
  threads.for_ranges(matrix.format.channels, 256, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      constexpr int kLimit = 100;  // leaves room in fp32 for the decoder's own factors
      const ScaleRange range = scale_range(matrix, channel);
      int exponent = 0;
      std::frexp(range.most, &exponent);
      normalizers[channel] = std::ldexp(1.0F, -std::clamp(exponent, -kLimit, kLimit));
      if (range.least * kFoldableScaleRatio < range.most) foldable = false;
    }
  });
  if (!foldable) std::ranges::transform(normalizers, normalizers.begin(), std::negate{});
  return normalizers;
}

}  // namespace bitkiln::cuda
