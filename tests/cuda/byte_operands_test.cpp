// Rounded activations, on the 8-bit tensor cores.

#include <cmath>

#include "base/error.hpp"
#include "cuda/gpu_layer.hpp"
#include "support/random_weight.hpp"
#include "support/vectors.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {
namespace {

LayerOptions rounding_for(const Weight& weight, bool batch_invariant = false) {
  const bool integers = is_integer(weight.codes.element);
  return {integers ? Activations::kInt8 : Activations::kFp8, batch_invariant};
}

// Rows of different sizes that rounding leaves as they are.
Tensor already_rounded(const Weight& weight, DType dtype, int64_t rows) {
  const bool integers = is_integer(weight.codes.element);
  const int64_t columns = weight.in_features;
  const Tensor codes = random_bytes(DType::kU8, {rows, columns}, 0, 253);
  Tensor x = Tensor::zeros(dtype, {rows, columns});
  for (int64_t i = 0; i < x.size(); ++i) {
    const int64_t row = i / columns;
    const int code = i % columns == row % columns ? 0 : codes.data<uint8_t>()[i];
    const auto e4m3 = static_cast<uint8_t>(126 - code / 2 + 128 * (code % 2));
    const float value =
        integers ? static_cast<float>(127 - code) : load_float(DType::kE4M3, &e4m3, 0);
    store_float(dtype, x.mutable_data(), i, std::ldexp(value, -6 - static_cast<int>(row % 3)));
  }
  return x;
}

void expect_weights_untouched(const Weight& weight, const std::vector<int64_t>& row_counts,
                              DType dtype = DType::kF16) {
  const GpuLayer layer(weight, rounding_for(weight));
  for (const int64_t rows : row_counts) {
    const Tensor x = already_rounded(weight, dtype, rows);
    EXPECT_NE(layer.explain(x).find("8-bit operands"), std::string::npos);
    EXPECT_LE(relative_error(layer(x), reference_multiply(weight, x, own_threads())),
              tolerance(dtype))
        << "x " << x.describe() << ": " << layer.explain(x);
  }
}

TEST_P(OnGpu, Int8WithEveryWidth) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const bool symmetric : {true, false}) {
      expect_weights_untouched(random_weight({600, 200, bits, 16 << (bits + symmetric) % 4,
                                              symmetric, bits % 3 == 0, DType::kF16, symmetric}),
                               {150}, bits % 2 == 0 ? DType::kF16 : DType::kBF16);
    }
  }
}

TEST_P(OnGpu, Int8WithEveryNumberOfRows) {
  expect_weights_untouched(random_weight({1152, 4112}), {33, 64, 100, 129, 300, 1025, 2500});
  expect_weights_untouched(random_weight({40000, 64}), {40});
}

// A warpgroup idles in the last tile of a row, and an odd number of row tiles leaves one unpaired.
TEST_P(OnGpu, Int8InManyTiles) {
  for (const int bits : {4, 8})
    expect_weights_untouched(random_weight({384, 4176, bits, 128, bits == 4}), {3900});
}

TEST_P(OnGpu, Int8WithOtherIntegerFormats) {
  for (const char* name : {"exl2/b3_2_mixed_groups", "qqq/g128"})
    expect_weights_untouched(load_layer_vector(name).weight, {70});
  for (const Element element : {Element::kBinary, Element::kTernary})
    expect_weights_untouched(random_weight_of(element, {600, 200, 2}), {70, 300});
}

TEST_P(OnGpu, Fp8WithEitherType) {
  expect_weights_untouched(
      random_weight_of(Element::kE4M3, {1152, 4112, 8, 128, true, false, DType::kF32, true}),
      {33, 129, 1100});
  Weight wide = random_weight_of(Element::kE5M2, {600, 200, 8, 32});
  expect_weights_untouched(wide, {150}, DType::kBF16);
}

TEST_P(OnGpu, RoundingGaussianRowsCostsLittle) {
  for (const auto& [weight, limit] : {std::pair{random_weight({4096, 256}), 0.02},
                                      {random_weight_of(Element::kE4M3, {4096, 256, 8}), 0.05}}) {
    const Tensor x = random_normal(DType::kBF16, {100, 4096});
    const Tensor y = GpuLayer(weight, rounding_for(weight))(x);
    const Tensor expected = reference_multiply(weight, x, own_threads());
    double error = 0;
    double size = 0;
    for (int64_t i = 0; i < y.size(); ++i) {
      error += std::pow(y.float_at(i) - expected.data<double>()[i], 2);
      size += std::pow(expected.data<double>()[i], 2);
    }
    EXPECT_LT(std::sqrt(error / size), limit);
  }
}

TEST_P(OnGpu, RoundedRowsDoNotDependOnTheirNeighbours) {
  const Weight weight = random_weight({1024, 512});
  const GpuLayer layer(weight, rounding_for(weight, true));
  const Tensor row = random_normal(DType::kF16, {1, 1024}, 99);
  const Tensor alone = layer(row);
  for (const int64_t rows : {4, 300}) {
    Tensor x = random_normal(DType::kF16, {rows, 1024});
    std::copy_n(row.data(), row.bytes(), x.mutable_data() + row.bytes());
    std::fill_n(x.mutable_data() + 3 * row.bytes(), row.bytes(), std::byte{0});
    store_float(DType::kF16, x.mutable_data(), 1023, NAN);
    store_float(DType::kF16, x.mutable_data(), 2 * 1024, INFINITY);
    const Tensor y = layer(x);
    EXPECT_TRUE(std::equal(alone.data(), alone.data() + alone.bytes(), y.data() + alone.bytes()));
    EXPECT_TRUE(std::isnan(y.float_at(0)));
    EXPECT_FALSE(std::isfinite(y.float_at(2 * 512)));
    EXPECT_EQ(y.float_at(3 * 512), 0);
  }
}

TEST(ByteOperands, OtherPairingsAreRefused) {
  const Weight fp8 = random_weight_of(Element::kE4M3, {128, 16, 8});
  EXPECT_THROW(GpuPacking(fp8, {Activations::kInt8}), Error);
  EXPECT_THROW(GpuPacking(random_weight({}), {Activations::kFp8}), Error);
  EXPECT_THROW(GpuPacking(random_weight_of(Element::kE4M3Fnuz, {128, 16, 8}), {Activations::kFp8}),
               Error);
  EXPECT_THROW(GpuPacking(random_weight_of(Element::kE2M1, {128, 16, 4}), {Activations::kFp8}),
               Error);
}

}  // namespace
}  // namespace bitkiln::testing
