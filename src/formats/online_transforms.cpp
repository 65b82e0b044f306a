#include "formats/online_transforms.hpp"

#include <algorithm>
#include <bit>
#include <vector>

// Each block of a row is multiplied by a stored matrix M, or by its transpose if the transform is
// inverse, and divided by the root of its size. The type hadamard has Sylvester's matrix H, and
// random-hadamard has H with a sign on each row.
namespace bitkiln {
namespace {

// The factors s for which the matrix is diag(s) · H on an input, or H · diag(s) on an output.
std::vector<float> signs_of(const Module& module, const OnlineTransform& transform, int64_t size) {
  const std::string name = transform.matrix_name();
  if (!module.has(name) && !transform.is_random) return std::vector(size, 1.0F);
  module.expect(name, {DType::kF32, DType::kF64, DType::kBF16, DType::kF16}, {size, size});
  const Tensor matrix = module.load(name);
  const bool rows_have_signs = transform.is_on_output == transform.is_inverse;
  std::vector<float> signs(size);
  for (int64_t i = 0; i < size; ++i) signs[i] = matrix.float_at(rows_have_signs ? i * size : i);
  for (int64_t row = 0; row < size; ++row) {
    for (int64_t column = 0; column < size; ++column) {
      const float sign = signs[rows_have_signs ? row : column];
      const bool is_flipped = std::popcount(static_cast<uint64_t>(row & column)) % 2 != 0;
      const float entry = matrix.float_at(row * size + column);
      if (entry == (is_flipped ? -sign : sign) && (sign == 1 || sign == -1)) continue;
      refuse("{} has {} at [{}, {}]; only Sylvester's matrix is supported, with signs on its {}",
             name, entry, row, column, rows_have_signs ? "rows" : "columns");
    }
  }
  return signs;
}

// Absent if all are 1.
Tensor repeated_signs(const std::vector<float>& signs, int64_t length) {
  if (std::ranges::count(signs, 1.0F) == std::ssize(signs)) return {};
  Tensor scales = Tensor::zeros(DType::kF16, {length});
  for (int64_t i = 0; i < length; ++i) {
    scales.mutable_data<uint16_t>()[i] = float_to_half(signs[i % std::ssize(signs)]);
  }
  return scales;
}

}  // namespace

int64_t transform_size(const OnlineTransform& transform, const ModuleSummary& summary) {
  const int64_t length = transform.is_on_output ? summary.out_features : summary.in_features;
  const int64_t size = transform.block < 0 ? length : transform.block;
  if (size < 2 || length % size != 0 || !std::has_single_bit(static_cast<uint64_t>(size))) {
    refuse("the transform {} mixes {} of {} entries; expected a power of two that divides them",
           transform.scheme, size, length);
  }
  return size;
}

bool is_transform_matrix(const Module& module, std::string_view name) {
  return std::ranges::count(module.settings.transforms, name, &OnlineTransform::matrix_name) != 0;
}

void add_online_transforms(const Module& module, const ModuleSummary& summary, Weight& weight) {
  for (const OnlineTransform& transform : module.settings.transforms) {
    const bool on_output = transform.is_on_output;
    Hadamard& hadamard = on_output ? weight.after.hadamard : weight.before.hadamard;
    Tensor& scales = on_output ? weight.after.scales : weight.before.scales;
    if (hadamard || scales) {
      refuse("{} is a second transform of its {}", transform.scheme,
             on_output ? "output" : "input");
    }
    // Such a bias is added before the transform, where no engine that loads it would expect it.
    if (on_output && module.has("bias")) {
      refuse("the transform {} of its output is not supported with a bias", transform.scheme);
    }
    hadamard = {transform_size(transform, summary)};
    scales = repeated_signs(signs_of(module, transform, hadamard.block),
                            on_output ? summary.out_features : summary.in_features);
  }
}

}  // namespace bitkiln
