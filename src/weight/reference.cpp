#include "weight/reference.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "base/error.hpp"
#include "base/vectorized.hpp"
#include "weight/hadamard_matrices.hpp"
#include "weight/reference_decoder.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kChannelsPerTask = 32;

enum class Direction : uint8_t { kForward, kTransposed };

// Transforms each block of `entries`, where an entry is `width` consecutive numbers.
void apply_hadamard(const Hadamard& hadamard, Direction direction, std::span<double> entries,
                    int64_t width = 1) {
  if (!hadamard) return;
  const int64_t size = std::ssize(entries);
  const int64_t block = hadamard.block * width;
  const int outer = hadamard.outer;
  const int64_t inner = block / outer;
  run_vectorized([&] {
    for (int64_t step = width; step < inner; step *= 2) {
      for (int64_t base = 0; base < size; base += 2 * step) {
        for (int64_t i = base; i < base + step; ++i) {
          const double other = entries[i + step];
          entries[i + step] = entries[i] - other;
          entries[i] += other;
        }
      }
    }
  });
  const double scale = 1 / std::sqrt(static_cast<double>(hadamard.block));
  if (outer == 1) {
    for (double& entry : entries) entry *= scale;
    return;
  }
  const std::span<const int8_t> signs = hadamard_matrix(HadamardFamily::kRotation, outer);
  std::vector<double> mixed(block);
  for (int64_t base = 0; base < size; base += block) {
    std::ranges::fill(mixed, 0.0);
    for (int to = 0; to < outer; ++to) {
      for (int from = 0; from < outer; ++from) {
        const int entry = direction == Direction::kForward ? to * outer + from : from * outer + to;
        const double factor = scale * signs[entry];
        const double* source = &entries[base + from * inner];
        for (int64_t i = 0; i < inner; ++i) mixed[to * inner + i] += factor * source[i];
      }
    }
    std::ranges::copy(mixed, &entries[base]);
  }
}

void apply_scales(const Tensor& scales, std::span<double> row) {
  if (!scales) return;
  std::vector<float> factors(row.size());
  load_floats(scales, 0, factors);
  for (size_t i = 0; i < row.size(); ++i) row[i] *= factors[i];
}

void round_to_int8(std::span<double> row) {
  float largest = 0;
  for (double& entry : row) {
    entry = round_to_half(static_cast<float>(entry));
    largest = std::max(largest, std::fabs(static_cast<float>(entry)));
  }
  const float step = round_to_half(largest / 127);
  for (double& entry : row) {
    const float steps = step == 0 ? 0 : std::rint(static_cast<float>(entry) / step);
    if (!std::isnan(entry)) entry = static_cast<double>(std::clamp(steps, -128.0F, 127.0F)) * step;
  }
}

// The linear part of Weight::before, and its transpose, which folds it into a row of V.
class InputMap {
 public:
  explicit InputMap(const InputTransform& before) : before_(before) {
    const Tensor& angles = before.rotations.angles;
    for (int64_t i = 0, count = angles.size(); i < count; ++i) {
      const double angle = angles.float_at(i);
      turns_.push_back({std::cos(angle), std::sin(angle)});
    }
  }

  bool is_identity() const {
    return !before_.scales && !before_.hadamard && !before_.rotations && !before_.permutation;
  }

  void forward(std::span<double> row) const {
    apply_scales(before_.scales, row);
    apply_hadamard(before_.hadamard, Direction::kForward, row);
    for (int64_t round = 0; round < rounds(); ++round) rotate(round, 1, row);
    permute(Direction::kForward, row);
  }

  void transposed(std::span<double> row) const {
    permute(Direction::kTransposed, row);
    for (int64_t round = rounds() - 1; round >= 0; --round) rotate(round, -1, row);
    apply_hadamard(before_.hadamard, Direction::kTransposed, row);
    apply_scales(before_.scales, row);
  }

 private:
  struct Turn {
    double cos;
    double sin;
  };

  int64_t rounds() const { return before_.rotations ? before_.rotations.pairs.dim(0) : 0; }

  void rotate(int64_t round, double sense, std::span<double> row) const {
    const int64_t columns = std::ssize(row);
    const int64_t group = before_.rotations.group;
    const int16_t* pairs = before_.rotations.pairs.data<int16_t>() + round * columns;
    const Turn* turn = &turns_[round * columns / 2];
    for (int64_t base = 0; base < columns; base += group) {
      for (int64_t i = base; i < base + group; i += 2, ++turn) {
        double& first = row[base + pairs[i]];
        double& second = row[base + pairs[i + 1]];
        const double turned = first * turn->cos + second * sense * turn->sin;
        second = second * turn->cos - first * sense * turn->sin;
        first = turned;
      }
    }
  }

  void permute(Direction direction, std::span<double> row) const {
    if (!before_.permutation) return;
    const auto* permutation = before_.permutation.data<int32_t>();
    const std::vector<double> source(row.begin(), row.end());
    for (size_t column = 0; column < row.size(); ++column) {
      if (direction == Direction::kForward) {
        row[column] = source[permutation[column]];
      } else {
        row[permutation[column]] = source[column];
      }
    }
  }

  const InputTransform& before_;
  std::vector<Turn> turns_;
};

// Faulting in a fresh output 4 KiB at a time takes longer than decoding into it.
void ask_for_huge_pages(void* memory, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kHugePage);
  if (bytes - skipped < 2 * kHugePage) return;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

double dot(const double* left, const double* right, int64_t count) {
  std::array<double, 8> sums{};  // independent, so that the loop is vectorized
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += left[i + lane] * right[i + lane];
  }
  for (; i < count; ++i) sums[0] += left[i] * right[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

void decode_channels(const Weight& weight, int64_t first_channel, int64_t count, float* out) {
  RowDecoder decoder(weight);
  const auto columns = static_cast<size_t>(weight.codes.columns());
  for (int64_t i = 0; i < count; ++i)
    decoder.decode(first_channel + i, {out + i * columns, columns});
}

void dequantize(const Weight& weight, DType dtype, void* out, const Threads& threads) {
  if (!is_float(dtype)) {
    fail("cannot dequantize to {}: expected float16, bfloat16 or float32", name_of(dtype));
  }
  ask_for_huge_pages(out, weight.out_features * weight.in_features * size_of(dtype));
  const RowDecoder prototype(weight);
  const InputMap input_map(weight.before);
  const OutputTransform& after = weight.after;
  const int64_t columns = weight.codes.columns();
  const auto store = [&](int64_t channel, const std::vector<float>& row) {
    store_floats(std::span(row).first(weight.in_features), dtype,
                 static_cast<std::byte*>(out) + channel * weight.in_features * size_of(dtype));
  };

  if (input_map.is_identity() && !after.hadamard && !after.scales) {
    threads.for_ranges(weight.out_features, kChannelsPerTask, [&](int64_t begin, int64_t end) {
      RowDecoder decoder = prototype;
      std::vector<float> row(columns);
      for (int64_t channel = begin; channel < end; ++channel) {
        decoder.decode(channel, row);
        store(channel, row);
      }
    });
    return;
  }

  const int64_t grain = after.hadamard ? after.hadamard.block : kChannelsPerTask;
  threads.for_ranges(weight.codes.channels, grain, [&](int64_t begin, int64_t end) {
    RowDecoder decoder = prototype;
    std::vector<float> row(columns);
    std::vector<double> rows((end - begin) * columns);
    for (int64_t channel = begin; channel < end; ++channel) {
      const std::span<double> wide(&rows[(channel - begin) * columns], columns);
      decoder.decode(channel, row);
      std::ranges::copy(row, wide.begin());
      input_map.transposed(wide);
    }
    apply_hadamard(after.hadamard, Direction::kForward, rows, columns);
    for (int64_t channel = begin; channel < std::min(end, weight.out_features); ++channel) {
      const double scale = after.scales ? after.scales.float_at(channel) : 1;
      const double* wide = &rows[(channel - begin) * columns];
      for (int64_t i = 0; i < columns; ++i) row[i] = static_cast<float>(wide[i] * scale);
      store(channel, row);
    }
  });
}

Tensor reference_multiply(const Weight& weight, const Tensor& x, const Threads& threads) {
  if (x.shape().size() != 2 || x.dim(1) != weight.in_features) {
    fail("x is {}, expected [rows, {}]", x.describe(), weight.in_features);
  }
  const int64_t rows = x.dim(0);
  const int64_t columns = weight.codes.columns();
  const int64_t channels = weight.codes.channels;

  const InputMap input_map(weight.before);
  std::vector<double> inputs(rows * columns);
  threads.for_each(rows, [&](int64_t row) {
    const std::span<double> input(&inputs[row * columns], columns);
    for (int64_t i = 0; i < weight.in_features; ++i) {
      input[i] = x.float_at(row * weight.in_features + i);
    }
    input_map.forward(input);
    if (weight.before.rounds_to_int8) round_to_int8(input);
  });

  const RowDecoder prototype(weight);
  std::vector<double> products(rows * channels);
  // Few enough channels that they stay in cache while the rows stream past.
  threads.for_ranges(channels, 8, [&](int64_t begin, int64_t end) {
    RowDecoder decoder = prototype;
    std::vector<float> decoded((end - begin) * columns);
    for (int64_t channel = begin; channel < end; ++channel) {
      decoder.decode(channel, std::span(decoded).subspan((channel - begin) * columns, columns));
    }
    const std::vector<double> wide(decoded.begin(), decoded.end());
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t channel = begin; channel < end; ++channel) {
        products[row * channels + channel] =
            dot(&inputs[row * columns], &wide[(channel - begin) * columns], columns);
      }
    }
  });

  Tensor y = Tensor::zeros(DType::kF64, {rows, weight.out_features});
  threads.for_each(rows, [&](int64_t row) {
    const std::span<double> product(&products[row * channels], channels);
    apply_hadamard(weight.after.hadamard, Direction::kForward, product);
    apply_scales(weight.after.scales, product);
    double* output = y.mutable_data<double>() + row * weight.out_features;
    for (int64_t i = 0; i < weight.out_features; ++i) {
      output[i] = product[i] + (weight.bias ? weight.bias.float_at(i) : 0);
    }
  });
  return y;
}

}  // namespace bitkiln
