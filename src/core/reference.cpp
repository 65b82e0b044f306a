#include "core/reference.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "core/error.hpp"
#include "core/hadamard_matrices.hpp"
#include "core/trellis.hpp"

namespace bitkiln {
namespace {

// Channels to a task: whole trellis tiles, and enough to pay for a decoder's set-up.
constexpr int64_t kChannelsPerTask = 32;

template <int kBits>
void look_up_codes(const uint32_t* words, int64_t count, const float* values, float* out) {
  // Eight codes fill kBits whole bytes.
  const auto* bytes = reinterpret_cast<const uint8_t*>(words);
  int64_t i = 0;
  for (; i + 8 <= count; i += 8, bytes += kBits) {
    uint64_t octet = 0;
    std::memcpy(&octet, bytes, kBits);
    for (int j = 0; j < 8; ++j) out[i + j] = values[octet >> (j * kBits) & ((1U << kBits) - 1)];
  }
  for (; i < count; ++i) out[i] = values[get_field(words, kBits, i)];
}

constexpr std::array kLookUpCodes{look_up_codes<1>, look_up_codes<2>, look_up_codes<3>,
                                  look_up_codes<4>, look_up_codes<5>, look_up_codes<6>,
                                  look_up_codes<7>, look_up_codes<8>};

// Rows of V. What every row needs is worked out once; threads may share a decoder.
class Decoder {
 public:
  explicit Decoder(const Weight& weight) : weight_(weight), columns_(weight.codes.columns()) {
    const Element element = weight.codes.element;
    if (!is_trellis(element)) {
      for (const CodeRun& run : weight.codes.runs) values_.push_back(values_of(run));
    }
    const auto* group_of = weight.group_of.data<int32_t>();
    for (int64_t column = 0; column < columns_; ++column) {
      if (spans_.empty() || spans_.back().group != group_of[column]) {
        spans_.push_back({column, column, group_of[column]});
      }
      ++spans_.back().end;
    }
  }

  void decode(int64_t channel, float* row) const {
    if (is_trellis(weight_.codes.element)) {
      decode_trellis(channel, row);
    } else {
      decode_fields(channel, row);
    }
    apply_groups(channel, row);
    apply_rounding(row);
    if (weight_.final_scale) {
      multiply(row, columns_, weight_.final_scale.at(channel, 0), weight_.final_scale.divides);
    }
  }

 private:
  // Consecutive columns of one group.
  struct Span {
    int64_t begin;
    int64_t end;
    int32_t group;
  };
  using Values = std::array<float, 256>;

  static void multiply(float* values, int64_t count, float factor, bool divides) {
    if (divides) {
      for (int64_t i = 0; i < count; ++i) values[i] /= factor;
    } else {
      for (int64_t i = 0; i < count; ++i) values[i] *= factor;
    }
  }

  Values values_of(const CodeRun& run) const {
    const Element element = weight_.codes.element;
    const int zero_point = weight_.zero_points ? 0 : run.zero_point;
    Values values{};
    for (int code = 0; code < 1 << run.bits; ++code) {
      values[code] = element == Element::kInteger
                         ? static_cast<float>(code - zero_point)
                         : minifloat_to_float(minifloat_type(element), code);
    }
    return values;
  }

  void decode_fields(int64_t channel, float* row) const {
    const Codes& codes = weight_.codes;
    const uint32_t* words = codes.words.data<uint32_t>() + channel * codes.words.dim(1);
    for (size_t i = 0; i < codes.runs.size(); ++i) {
      const CodeRun& run = codes.runs[i];
      kLookUpCodes.at(run.bits - 1)(words, run.columns, values_[i].data(), row);
      words += run.words();
      row += run.columns;
    }
  }

  void decode_trellis(int64_t channel, float* row) const {
    using trellis::kTileSide;
    const Codes& codes = weight_.codes;
    const int bits = codes.runs.front().bits;
    const int64_t tiles = columns_ / kTileSide;
    const uint32_t* first_tile =
        codes.words.data<uint32_t>() + channel / kTileSide * tiles * trellis::tile_words(bits);
    for (int index = 0; index < trellis::kTileStates; ++index) {
      if (trellis::channel_of(index) != channel % kTileSide) continue;
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const uint32_t* words = first_tile + tile * trellis::tile_words(bits);
        row[tile * kTileSide + trellis::column_of(index)] =
            trellis::value(codes.element, trellis::state(words, bits, index));
      }
    }
  }

  void apply_groups(int64_t channel, float* row) const {
    std::vector<float> scales(weight_.groups);
    for (int64_t group = 0; group < weight_.groups; ++group) {
      scales[group] = weight_.group_scale(channel, group);
    }
    const uint8_t* zero_points =
        weight_.zero_points ? weight_.zero_points.data<uint8_t>() + channel * weight_.groups
                            : nullptr;
    for (const Span& span : spans_) {
      if (zero_points != nullptr) {
        const auto zero_point = static_cast<float>(zero_points[span.group]);
        for (int64_t column = span.begin; column < span.end; ++column) row[column] -= zero_point;
      }
      multiply(row + span.begin, span.end - span.begin, scales[span.group], weight_.scale.divides);
    }
  }

  void apply_rounding(float* row) const {
    if (weight_.rounding == Rounding::kHalf) {
      std::transform(row, row + columns_, row, round_to_half);
    } else if (weight_.rounding == Rounding::kInt8) {
      std::transform(row, row + columns_, row,
                     [](float value) { return std::clamp(std::rint(value), -128.0F, 127.0F); });
    }
  }

  const Weight& weight_;
  int64_t columns_;
  std::vector<Values> values_;  // for each run, by code
  std::vector<Span> spans_;
};

enum class Direction : uint8_t { kForward, kTransposed };

// Transforms each block of `entries`, where an entry is `width` consecutive numbers.
void apply_hadamard(const Hadamard& hadamard, Direction direction, std::span<double> entries,
                    int64_t width = 1) {
  if (!hadamard) return;
  const int64_t size = std::ssize(entries);
  const int64_t block = hadamard.block * width;
  const int outer = hadamard.outer;
  const int64_t inner = block / outer;
  for (int64_t step = width; step < inner; step *= 2) {
    for (int64_t base = 0; base < size; base += 2 * step) {
      for (int64_t i = base; i < base + step; ++i) {
        const double other = entries[i + step];
        entries[i + step] = entries[i] - other;
        entries[i] += other;
      }
    }
  }
  const std::span<const int8_t> signs = hadamard_matrix(HadamardFamily::kRotation, outer);
  const double scale = 1 / std::sqrt(static_cast<double>(hadamard.block));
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
  for (int64_t i = 0, count = scales.size(); i < count; ++i) row[i] *= scales.float_at(i);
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

double dot(const double* left, const double* right, int64_t count) {
  std::array<double, 8> sums{};  // independent, so that the loop is vectorized
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int lane = 0; lane < 8; ++lane) sums[lane] += left[i + lane] * right[i + lane];
  }
  for (; i < count; ++i) sums[0] += left[i] * right[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void store_row(const float* row, int64_t count, DType dtype, std::byte* out) {
  if (dtype == DType::kF32) {
    std::memcpy(out, row, count * sizeof(float));
    return;
  }
  const auto round = dtype == DType::kF16 ? float_to_half : float_to_bfloat;
  std::transform(row, row + count, reinterpret_cast<uint16_t*>(out), round);
}

}  // namespace

void decode_channels(const Weight& weight, int64_t first_channel, int64_t count, float* out) {
  const Decoder decoder(weight);
  const int64_t columns = weight.codes.columns();
  for (int64_t i = 0; i < count; ++i) decoder.decode(first_channel + i, out + i * columns);
}

void dequantize(const Weight& weight, DType dtype, void* out, const Threads& threads) {
  if (dtype != DType::kF16 && dtype != DType::kBF16 && dtype != DType::kF32) {
    fail("cannot dequantize to {}: expected float16, bfloat16 or float32", name_of(dtype));
  }
  const Decoder decoder(weight);
  const InputMap input_map(weight.before);
  const OutputTransform& after = weight.after;
  const int64_t columns = weight.codes.columns();
  const auto store = [&](int64_t channel, const std::vector<float>& row) {
    store_row(row.data(), weight.in_features, dtype,
              static_cast<std::byte*>(out) + channel * weight.in_features * size_of(dtype));
  };

  if (input_map.is_identity() && !after.hadamard && !after.scales) {
    threads.for_ranges(weight.out_features, kChannelsPerTask, [&](int64_t begin, int64_t end) {
      std::vector<float> row(columns);
      for (int64_t channel = begin; channel < end; ++channel) {
        decoder.decode(channel, row.data());
        store(channel, row);
      }
    });
    return;
  }

  const int64_t grain = after.hadamard ? after.hadamard.block : kChannelsPerTask;
  threads.for_ranges(weight.codes.channels, grain, [&](int64_t begin, int64_t end) {
    std::vector<float> row(columns);
    std::vector<double> rows((end - begin) * columns);
    for (int64_t channel = begin; channel < end; ++channel) {
      const std::span<double> wide(&rows[(channel - begin) * columns], columns);
      decoder.decode(channel, row.data());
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

  const Decoder decoder(weight);
  std::vector<double> products(rows * channels);
  // Few enough channels that they stay in cache while the rows stream past.
  threads.for_ranges(channels, 8, [&](int64_t begin, int64_t end) {
    std::vector<float> decoded((end - begin) * columns);
    for (int64_t channel = begin; channel < end; ++channel) {
      decoder.decode(channel, &decoded[(channel - begin) * columns]);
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
