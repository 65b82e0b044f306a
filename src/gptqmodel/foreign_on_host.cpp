#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "gptqmodel/foreign.hpp"

namespace bitkiln::cuda {
namespace {

double entry(const ForeignTable& vector, int index, double otherwise) {
  if (vector.data == nullptr) return otherwise;
  return HostTeam::load(vector.data, vector.type, vector.index(0, index));
}

void apply_hadamard(std::span<double> row) {
  for (size_t distance = 1; distance < ForeignProduct::kHadamardBlock; distance *= 2) {
    for (size_t i = 0; i < row.size(); ++i) {
      if ((i & distance) != 0) continue;
      const double sum = (row[i] + row[i + distance]) * M_SQRT1_2;
      row[i + distance] = (row[i] - row[i + distance]) * M_SQRT1_2;
      row[i] = sum;
    }
  }
}

}  // namespace

void multiply_foreign_on_host(const ForeignProduct& product, const Call& call,
                              const Threads& threads) {
  const int columns = product.matrix.columns;
  const int channels = product.matrix.channels;
  const bool rotated = product.input_scales.data != nullptr;
  std::vector<float> weights(int64_t{channels} * columns);
  const Expand expand{product.matrix, weights.data(), 1, columns, Real::kF32};
  run_job<Expand>(product.format, {expand, {}, {}, false}, {.threads = &threads});
  if (product.format.record.rounds_to_int8) {
    for (float& weight : weights) weight = std::clamp(std::nearbyint(weight), -128.0F, 127.0F);
  }
  threads.for_each(call.rows, [&](int64_t row) {
    std::vector<double> x(columns);
    std::vector<double> y(channels);
    for (int k = 0; k < columns; ++k) {
      const int source = product.sources == nullptr ? k : product.sources[k];
      if (source < 0 || source >= columns) continue;
      x[k] = load_float(call.dtype, call.x, row * call.x_stride + source) *
             entry(product.input_scales, k, 1);
    }
    if (rotated) apply_hadamard(x);
    for (int n = 0; n < channels; ++n) {
      y[n] = std::inner_product(x.begin(), x.end(), &weights[int64_t{n} * columns], 0.0) *
             entry(product.channel_factors, n, 1) * product.channel_gain;
    }
    if (rotated) apply_hadamard(y);
    for (int n = 0; n < channels; ++n) {
      const double value = y[n] * entry(product.output_scales, n, 1) + entry(product.bias, n, 0);
      store_float(call.dtype, call.y, row * channels + n, static_cast<float>(value));
    }
  });
}

}  // namespace bitkiln::cuda
