#pragma once

#include <cstdint>

namespace bitkiln {

struct RoundingScheme {
  int bits = 4;                   // 2 to 8
  int64_t group_size = 128;       // -1 for a whole row; the last group may be short
  bool symmetric = true;          // every zero point is 2^(bits - 1)
  bool only_half_scales = false;  // as other libraries' kernels need; too large a scale is an error

  bool operator==(const RoundingScheme&) const = default;
};

}  // namespace bitkiln
