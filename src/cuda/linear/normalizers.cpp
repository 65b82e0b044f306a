#include "cuda/linear/normalizers.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <limits>

#include "base/arithmetic.hpp"
#include "cuda/kernels/codes/record.hpp"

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
    // An offset of 256 scales is no larger than a code times its scale may be.
    const float magnitude = std::max(std::fabs(matrix.scale_at(channel, unit)),
                                     std::fabs(matrix.offset_at(channel, unit)) / 256);
    if (magnitude == 0 || !std::isfinite(magnitude)) continue;
    range = {std::min(range.least, magnitude), std::max(range.most, magnitude)};
  }
  return range;
}

// Whether a weight of the channel rounds to a number outside int8. Only large scales can do that.
bool needs_clamp(const Matrix& matrix, int64_t channel) {
  if (matrix.format.is_ragged()) return true;
  const uint32_t* words = matrix.words.data<uint32_t>() + channel * matrix.words.dim(1);
  int64_t entry = channel * matrix.scales.dim(1);
  for (const Segment& segment : matrix.format.segments) {
    for (int64_t first = 0; first < segment.slots; first += segment.unit, ++entry) {
      const float scale = matrix.scales.float_at(entry);
      const int zero =
          matrix.zero_points ? matrix.zero_points.data<uint8_t>()[entry] : segment.zero_point;
      const auto fits = [&](uint32_t code) {
        const float weight = static_cast<float>(static_cast<int>(code) - zero) * scale;
        return weight >= -128.5F && weight < 127.5F;
      };
      if (fits(0) && fits((1U << segment.bits) - 1)) continue;
      for (int64_t slot = first; slot < first + segment.unit; ++slot) {
        if (!fits(get_field(words, segment.bits, slot))) return true;
      }
    }
    words += segment.words();
  }
  return false;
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
      const bool refuses = matrix.format.rounds_to_int8
                               ? needs_clamp(matrix, channel)
                               : range.least * kFoldableScaleRatio < range.most;
      if (refuses) foldable = false;
    }
  });
  if (!foldable) std::ranges::transform(normalizers, normalizers.begin(), std::negate{});
  return normalizers;
}

}  // namespace bitkiln::cuda
