#pragma once

#include <cstdint>
#include <optional>

#include "base/error.hpp"
#include "base/tensor.hpp"

namespace bitkiln {

// A tensor [..., width] seen as a matrix.
struct Rows {
  int64_t count = 1;
  // Elements from one row to the next. Absent unless rows are contiguous and evenly spaced.
  std::optional<int64_t> stride;
};

// `strides` is null for a contiguous tensor.
inline Rows rows_of(int64_t ndim, const int64_t* shape, const int64_t* strides, int64_t width) {
  if (ndim < 1 || shape[ndim - 1] != width) {
    fail("x has shape {}, but the layer takes [..., {}]", describe(Shape(shape, shape + ndim)),
         width);
  }
  int64_t count = 1;
  int64_t stride = width;
  bool even = strides == nullptr || width == 1 || strides[ndim - 1] == 1;
  for (int64_t axis = ndim - 2; axis >= 0; --axis) {
    if (strides != nullptr && shape[axis] != 1) {
      if (count == 1) stride = strides[axis];
      even = even && stride >= 0 && strides[axis] == stride * count;
    }
    count *= shape[axis];
  }
  return {count, even ? std::optional(stride) : std::nullopt};
}

}  // namespace bitkiln
