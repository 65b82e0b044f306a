#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "cpu/linear/backend.hpp"

namespace bitkiln::cpu {

inline void PrintTo(Isa isa, std::ostream* stream) { *stream << name_of(isa); }

}  // namespace bitkiln::cpu

namespace bitkiln::testing {

// Memory that ends where an unreadable page begins, and starts full of NaN.
class FencedBuffer {
 public:
  explicit FencedBuffer(int64_t bytes);

  std::byte* data() const { return data_; }

 private:
  std::shared_ptr<void> mapping_;
  std::byte* data_;
};

// A weight, packed for one instruction set.
class CpuLayer {
 public:
  CpuLayer(const Weight& weight, cpu::Isa isa, const LayerOptions& options = {});

  // Takes the first in_features entries of each row of `x`.
  Tensor operator()(const Tensor& x, const Threads& threads = own_threads()) const;

  const Backend& backend() const { return *backend_; }
  const Lowered& lowered() const { return lowered_; }
  Tensor packed() const;
  Matrix unpack() const;

 private:
  int64_t packed_bytes() const;

  Tensor bias_;
  Lowered lowered_;
  std::unique_ptr<Backend> backend_;
  FencedBuffer packed_;
};

// Runs a test once for each instruction set.
class OnEachIsa : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  void SetUp() override;

  static CpuLayer pack(const Weight& weight, const LayerOptions& options = {}) {
    return {weight, GetParam(), options};
  }

  // Against reference_multiply, on Gaussian rows of each type.
  static void expect_matches(const Weight& weight, std::initializer_list<int64_t> row_counts);
};

// Rows [first, first + count) of a matrix.
Tensor rows_of(const Tensor& matrix, int64_t first, int64_t count);

Tensor filled(DType dtype, Shape shape, float value);

}  // namespace bitkiln::testing

#define BITKILN_ON_EACH_ISA(Suite)                                             \
  class Suite : public OnEachIsa {};                                           \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::ValuesIn(cpu::built_isas()), \
                           ::testing::PrintToStringParamName())
