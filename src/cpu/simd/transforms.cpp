// The two factors of a Hadamard transform.
#include "cpu/kernels.hpp"
#include "cpu/simd/vector.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

// The butterflies at distances below `block` that stay within a vector.
BITKILN_INLINE F32 butterflies_in_lanes(F32 v, int64_t block) {
  BITKILN_UNROLL
  for (uint32_t distance = 1; distance < kLanes; distance *= 2) {
    const F32 signs = (lane_numbers() & distance) != 0 ? splat(-1.0F) : splat(1.0F);
    if (distance < block) v = fma(v, signs, swap_lanes(v, distance));
  }
  return v;
}

// One pass does the butterflies among each kRadix vectors that lie `distance` apart.
template <int kRadix, bool kInLanes>
void butterflies(float* values, int64_t count, int64_t distance) {
  for (int64_t group = 0; group < count; group += kRadix * distance) {
    for (int64_t first = group; first < group + distance; first += kLanes) {
      F32 v[kRadix];
      BITKILN_UNROLL
      for (int i = 0; i < kRadix; ++i) {
        v[i] = load<F32>(values + first + i * distance);
        if constexpr (kInLanes) v[i] = butterflies_in_lanes(v[i], kLanes);
      }
      BITKILN_UNROLL
      for (int step = 1; step < kRadix; step *= 2) {
        BITKILN_UNROLL
        for (int i = 0; i < kRadix; ++i) {
          if ((i & step) != 0) continue;
          const F32 sum = v[i] + v[i + step];
          v[i + step] = v[i] - v[i + step];
          v[i] = sum;
        }
      }
      BITKILN_UNROLL
      for (int i = 0; i < kRadix; ++i) store(values + first + i * distance, v[i]);
    }
  }
}

// Returns the distance at which the next pass starts.
template <bool kInLanes>
int64_t pass(float* values, int64_t count, int64_t block, int64_t distance) {
  const int64_t radix = min<int64_t>(8, block / distance);
  (radix == 8   ? butterflies<8, kInLanes>
   : radix == 4 ? butterflies<4, kInLanes>
                : butterflies<2, kInLanes>)(values, count, distance);
  return distance * radix;
}

void sylvester(float* values, int64_t count, int64_t block) {
  if (block > kLanes) {
    int64_t distance = pass<true>(values, count, block, kLanes);
    while (distance < block) distance = pass<false>(values, count, block, distance);
    return;
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const size_t bytes = min<int64_t>(kLanes, count - i) * sizeof(float);
    F32 v{};
    __builtin_memcpy(&v, values + i, bytes);
    v = butterflies_in_lanes(v, block);
    __builtin_memcpy(values + i, &v, bytes);
  }
}

constexpr int kMixedRows = 4;  // divides every order

// kMixedRows rows of the result, kCount values of type T (a vector or a float) wide.
template <class T, int kCount>
BITKILN_INLINE void mix_tile(const float* values, int order, int64_t length,
                             const float (*weights)[kMixedRows], float* result) {
  constexpr int64_t kStep = sizeof(T) / sizeof(float);
  T sums[kMixedRows * kCount] = {};
  for (int c = 0; c < order; ++c, values += length) {
    BITKILN_UNROLL
    for (int i = 0; i < kMixedRows * kCount; ++i) {
      const T value = load<T>(values + i % kCount * kStep);
      const float weight = weights[c][i / kCount];
      if constexpr (kStep == 1) {
        sums[i] += value * weight;
      } else {
        sums[i] = fma(value, splat(weight), sums[i]);
      }
    }
  }
  BITKILN_UNROLL
  for (int i = 0; i < kMixedRows * kCount; ++i) {
    store(result + i / kCount * length + i % kCount * kStep, sums[i]);
  }
}

void mix(const float* values, int order, int64_t length, const int8_t* signs, int row_stride,
         int column_stride, float* result) {
  constexpr int kMaxOrder = 172;
  constexpr int64_t kPair = int64_t{2} * kLanes;
  for (int a = 0; a < order; a += kMixedRows, result += kMixedRows * length) {
    float weights[kMaxOrder][kMixedRows];
    for (int c = 0; c < order; ++c) {
      for (int r = 0; r < kMixedRows; ++r) {
        weights[c][r] = signs[(a + r) * row_stride + c * column_stride];
      }
    }
    int64_t i = 0;
    for (; i + kPair <= length; i += kPair) {
      mix_tile<F32, 2>(values + i, order, length, weights, result + i);
    }
    for (; i + kLanes <= length; i += kLanes) {
      mix_tile<F32, 1>(values + i, order, length, weights, result + i);
    }
    for (; i < length; ++i) mix_tile<float, 1>(values + i, order, length, weights, result + i);
  }
}

}  // namespace

extern const TransformKernels kTransformKernels{sylvester, mix};

}  // namespace bitkiln::cpu::BITKILN_ISA
