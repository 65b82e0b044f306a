#include "cpu/transforms/operators.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "base/error.hpp"
#include "cpu/cpu_layer.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::testing {
namespace {

constexpr DType kF32 = DType::kF32;

Reals reals(const Tensor& tensor) {
  return {const_cast<std::byte*>(tensor.data()), tensor.dtype()};
}

BITKILN_ON_EACH_ISA(Operators);

Tensor plain_hadamard(const HadamardCall& call, const Tensor& x) {
  const int order = call.shape.outer;
  const int64_t inner = call.shape.block / order;
  const std::span<const int8_t> signs = hadamard_matrix(call.family, order);
  Tensor y = Tensor::zeros(DType::kF64, x.shape());
  for (int64_t i = 0; i < y.size(); ++i) {
    const int64_t to = i % call.length;
    for (int64_t from = 0; from < call.length; ++from) {
      const int64_t a = (call.transposed ? from : to) / inner;
      const int64_t c = (call.transposed ? to : from) / inner;
      const int sylvester = 1 - std::popcount<uint64_t>(to % inner & from % inner) % 2 * 2;
      y.mutable_data<double>()[i] +=
          1.0 * call.scale * signs[a * order + c] * sylvester * x.float_at(i - to + from);
    }
  }
  return y;
}

TEST_P(Operators, HadamardIsItsMatrix) {
  for (const Hadamard shape : {Hadamard{1}, Hadamard{8}, Hadamard{32}, Hadamard{64}, Hadamard{512},
                               Hadamard{48, 12}, Hadamard{320, 20}, Hadamard{448, 28}}) {
    for (const int64_t length : {shape.block, shape.block - shape.block / 3}) {
      for (const DType dtype : {kF32, DType::kBF16}) {
        const Tensor x = random_normal(dtype, {1 + 1200 / length, length});
        const Tensor y = x.clone();
        const HadamardCall call{reals(y),        reals(y), x.dim(0),
                                length,          shape,    HadamardFamily::kFast,
                                length % 2 == 1, 0.25F};
        cpu::hadamard(cpu::kernels_of(GetParam()), call, own_threads());
        EXPECT_LE(relative_error(y, plain_hadamard(call, x)), dtype == kF32 ? 1e-6 : 4e-3)
            << length << " of " << shape.block;
      }
    }
  }
}

struct Rotation {
  Rotation(int64_t rows, int64_t length, int64_t group, int64_t rounds)
      : x(random_normal(kF32, {rows, length})),
        pairs(Tensor::zeros(DType::kI16, {rounds, length})),
        angles(random_normal(kF32, {rounds, length / 2}, 2)),
        scales(random_normal(kF32, {length}, 3)),
        call{reals(x),      rows,         length, group, rounds, pairs.data<int16_t>(),
             reals(angles), reals(scales)} {
    std::mt19937 random(4);
    for (int64_t first = 0; first < pairs.size(); first += group) {
      int16_t* own = pairs.mutable_data<int16_t>() + first;
      std::iota(own, own + group, 0);
      std::shuffle(own, own + group, random);
    }
  }

  Tensor plain() const {
    Tensor y = Tensor::zeros(DType::kF64, x.shape());
    for (int64_t first = 0; first < y.size(); first += call.length) {
      double* row = y.mutable_data<double>() + first;
      for (int64_t i = 0; i < call.length; ++i) {
        row[i] = double{x.float_at(first + i)} * scales.float_at(i);
      }
      for (int64_t i = 0; i < pairs.size(); i += 2) {
        double* group = row + i % call.length / call.group * call.group;
        double& a = group[call.pairs[i]];
        double& b = group[call.pairs[i + 1]];
        const double angle = angles.float_at(i / 2);
        std::tie(a, b) = std::pair(a * std::cos(angle) + b * std::sin(angle),
                                   b * std::cos(angle) - a * std::sin(angle));
      }
    }
    return y;
  }

  // The slope of Σ plain() · weights along one entry of x, the angles or the scales.
  double slope(float& entry, const Tensor& weights) const {
    const float middle = entry;
    const float ends[] = {middle + 1e-3F, middle - 1e-3F};
    double sums[2] = {};
    for (int end = 0; end < 2; ++end) {
      entry = ends[end];
      const Tensor y = plain();
      for (int64_t i = 0; i < y.size(); ++i) sums[end] += y.data<double>()[i] * weights.float_at(i);
    }
    entry = middle;
    return (sums[0] - sums[1]) / (double{ends[0]} - ends[1]);
  }

  Tensor x;
  Tensor pairs;
  Tensor angles;
  Tensor scales;
  RotateCall call;
};

TEST_P(Operators, RotateTakesAnyGroupAndAngle) {
  for (const int64_t group : {2, 6, 64, 128, 384}) {
    for (const int64_t rows : {1, 35}) {
      for (const float size : {1.0F, 30.0F, 2e4F, 1e9F}) {
        Rotation rotation(rows, 384, group, group == 6 ? 0 : 3);
        for (int64_t i = 0; i < rotation.angles.size(); ++i) {
          rotation.angles.mutable_data<float>()[i] *= size;
        }
        const Tensor y = Tensor::zeros(kF32, rotation.x.shape());
        cpu::rotate(cpu::kernels_of(GetParam()), rotation.call, reals(y), own_threads());
        EXPECT_LE(relative_error(y, rotation.plain()), 1e-6) << group << ", angles of " << size;
      }
    }
  }
}

TEST_P(Operators, RotateBackwardGivesTheSlopes) {
  Rotation rotation(19, 150, 10, 3);
  const Tensor weights = random_normal(kF32, rotation.x.shape(), 9);
  const std::array inputs{&rotation.x, &rotation.angles, &rotation.scales};
  const std::array outputs{rotation.x.clone(), rotation.angles.clone(), rotation.scales.clone()};
  cpu::rotate_backward(cpu::kernels_of(GetParam()), rotation.call,
                       {reals(weights), reals(outputs[0]), reals(outputs[1]), reals(outputs[2])},
                       own_threads());
  for (size_t which = 0; which < inputs.size(); ++which) {
    const int64_t size = outputs[which].size();
    for (int64_t i = size - 1; i >= 0; i -= size / 11) {
      EXPECT_NEAR(outputs[which].float_at(i),
                  rotation.slope(inputs[which]->mutable_data<float>()[i], weights), 1e-4)
          << "input " << which << ", entry " << i;
    }
  }
}

TEST_P(Operators, RotateRefusesPairsThatAreNoPermutation) {
  for (const int entry : {-1, 16, 3}) {
    Rotation rotation(1, 32, 16, 2);
    rotation.pairs.mutable_data<int16_t>()[50] = rotation.pairs.mutable_data<int16_t>()[51] = entry;
    EXPECT_THAT(
        [&] {
          cpu::rotate(cpu::kernels_of(GetParam()), rotation.call, rotation.call.x, one_thread());
        },
        ::testing::ThrowsMessage<Error>(::testing::HasSubstr(text("] is {}, but", entry))));
  }
}

}  // namespace
}  // namespace bitkiln::testing
