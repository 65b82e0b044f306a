#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "base/error.hpp"
#include "support/temporary_directory.hpp"
#include "support/vectors.hpp"
#include "weight/reference.hpp"

namespace bitkiln::testing {

// Whether `action` throws a Failure whose message has every one of `words`.
template <class Failure = FormatError, class Action>
::testing::AssertionResult refuses(const Action& action,
                                   std::initializer_list<std::string_view> words) {
  try {
    action();
  } catch (const Failure& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) != std::string_view::npos) continue;
      return ::testing::AssertionFailure() << '"' << word << "\" is not in: " << error.what();
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

inline Tensor dense_of(const Weight& weight) {
  Tensor dense = Tensor::zeros(DType::kF32, {weight.out_features, weight.in_features});
  dequantize(weight, DType::kF32, dense.mutable_data(), own_threads());
  return dense;
}

inline Weight read_layer(const TensorMap& tensors, std::string_view config,
                         const ReadOptions& options = {}, std::string_view module = "layer") {
  return read_weight(tensors, Config::parse(config), module, own_threads(), options);
}

// Every element has the low bytes of `bits`.
inline Tensor filled(DType dtype, const Shape& shape, uint64_t bits) {
  Tensor tensor = Tensor::zeros(dtype, shape);
  for (int64_t i = 0; i < tensor.bytes(); ++i) {
    tensor.mutable_data<uint8_t>()[i] = bits >> 8 * (i % size_of(dtype));
  }
  return tensor;
}

}  // namespace bitkiln::testing
