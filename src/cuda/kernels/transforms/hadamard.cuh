#pragma once

#include "cuda/kernels/ptx/ptx.cuh"
#include "cuda/kernels/transforms/config.hpp"

// The stages of the Hadamard transform that kSteps describes. Sylvester's butterflies commute, so
// each is done wherever its two entries happen to meet.
namespace bitkiln::cuda {

constexpr int kSylvester = kSteps.sylvester();
constexpr int kOrder = kSteps.hadamard_outer;

// Those with strides from kFirst up to, but not including, kEnd.
template <int kFirst, int kEnd, int kCount>
BITKILN_INLINE void butterflies(float (&values)[kCount]) {
  if constexpr (kFirst < kEnd) {
    BITKILN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((i & kFirst) != 0) continue;
      const float difference = values[i] - values[i + kFirst];
      values[i] += values[i + kFirst];
      values[i + kFirst] = difference;
    }
    butterflies<2 * kFirst, kEnd>(values);
  }
}

// Among kAmong neighbouring lanes.
template <int kAmong, int kCount>
BITKILN_INLINE void lane_butterflies(float (&values)[kCount]) {
  if constexpr (kAmong > 1) {
    const float sign = (threadIdx.x & kAmong / 2) != 0 ? -1 : 1;
    BITKILN_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = fmaf(values[i], sign, __shfl_xor_sync(kAllLanes, values[i], kAmong / 2));
    lane_butterflies<kAmong / 2>(values);
  }
}

// Where an entry lies in shared memory. Bit 5 flips bit 2, and each later pair of bits flips bits 3
// and 4, so that lanes which differ in any two neighbouring high bits meet different banks. Adding
// four rows of the outer matrix flips nothing.
constexpr u32 swizzled(u32 index) {
  const u32 seen = index & (kOrder > 1 ? 4 * kSylvester - 1 : 1023);
  u32 pairs = seen >> 6;
  pairs ^= pairs >> 4;
  pairs ^= pairs >> 2;
  return index ^ (seen >> 3 & 4) ^ (pairs & 3) << 3;
}

// swizzled(index + offset), given swizzled(index), for a constant that shares no bit with `index`.
constexpr u32 further(u32 place, u32 offset) {
  return (place ^ swizzled(offset) % kLanes) + offset / kLanes * kLanes;
}

// The first of kCount runs of kLength entries, kStride apart, when such sets are numbered in order.
template <int kLength, int kCount, int kStride>
constexpr u32 first_of_set(u32 set) {
  return set / (kStride / kLength) * kStride * kCount + set % (kStride / kLength) * kLength;
}

// The largest first pass of the fewest even ones, of at most 32 entries each.
constexpr int radix_of(int size) {
  int bits = 0;
  while (size >> bits > 1) ++bits;
  return 1 << pieces(bits, pieces(bits, 5));
}

template <int kFirst, int kEnd>
BITKILN_INLINE void shared_butterflies(float* span) {
  if constexpr (kFirst < kEnd) {
    constexpr int kRadix = radix_of(kEnd / kFirst);
    BITKILN_ROLLED
    for (int set = threadIdx.x; set < kSteps.span / kRadix; set += kSteps.threads) {
      const u32 place = swizzled(first_of_set<1, kRadix, kFirst>(set));
      float values[kRadix];
      BITKILN_UNROLL
      for (int i = 0; i < kRadix; ++i) values[i] = span[further(place, i * kFirst)];
      butterflies<1, kRadix>(values);
      BITKILN_UNROLL
      for (int i = 0; i < kRadix; ++i) span[further(place, i * kFirst)] = values[i];
    }
    __syncthreads();
    shared_butterflies<kFirst * kRadix, kEnd>(span);
  }
}

// Multiplies by the outer matrix on the tensor cores. The span is a matrix of kOrder rows, with its
// blocks side by side, and a warp takes 32 of its columns and kOuterWarpRows rows of the result.
// An entry enters as two bfloat16 numbers, which meet the same sign; for an fp32 result, as three.
class OuterProduct {
 public:
  static constexpr int kColumns = kSteps.span / kOrder;

  // A lane's results: kRun consecutive columns of the rows `row` + 8·i.
  static constexpr int kLaneRows = (kOrder < kOuterWarpRows ? aligned(kOrder, 16) : 32) / 8;
  struct Results {
    float values[kLaneRows * kRun];
    int row;
    int column;
  };

  static constexpr u32 index_of(u32 row, u32 column) {
    return column / kSylvester * kSteps.hadamard_block + row * kSylvester + column % kSylvester;
  }

  BITKILN_INLINE OuterProduct() {
    if constexpr (kOrder > 1) {
      BITKILN_UNROLL
      for (int i = 0; i < kTiles * kSignWords; ++i)
        signs_[i] = kOuterSigns[(part() * kTiles * kSignWords + i) * kLanes + lane_index()];
    }
  }

  // Every thread calls take(results) equally often, and so may wait for the others there. Results
  // may lie beyond the matrix.
  template <class Take>
  BITKILN_INLINE void multiply(const float* span, const Take& take) const {
    constexpr int kRoundColumns = kSteps.threads / kLanes / kParts * 32;
    BITKILN_ROLLED
    for (int start = 0; start < kColumns; start += kRoundColumns) {
      const int first = start + threadIdx.x / kLanes / kParts * 32;
      float sums[kTiles][4][4] = {};
      if (first < kColumns) add_products(span, first + lane_index() / 4 * 4, sums);
      Results results{{}, part() * kOuterWarpRows + lane_index() / 4, first + lane_index() % 4 * 8};
      BITKILN_UNROLL
      for (int i = 0; i < kLaneRows * kRun; ++i) results.values[i] = sums[i / 16][i % 4][i / 4 % 4];
      take(results);
    }
  }

 private:
  static constexpr int kParts = pieces(kOrder, kOuterWarpRows);
  static constexpr int kTiles = kLaneRows / 2;
  static constexpr int kSignWords = pieces(kOrder, 32);

  BITKILN_INLINE static int part() { return threadIdx.x / kLanes % kParts; }

  // Four columns, of which those beyond the matrix repeat others.
  BITKILN_INLINE static void load(const float* span, int rows_down, int column, float* values) {
    const int row = lane_index() % 4;
    const float* lower = span + rows_down * kSylvester;
    if constexpr (kSylvester >= 4) {
      *reinterpret_cast<float4*>(values) = *reinterpret_cast<const float4*>(
          lower + swizzled(index_of(row, min(column, kColumns - 4))));
    } else {
      BITKILN_UNROLL
      for (int i = 0; i < 4; ++i) values[i] = lower[index_of(row, min(column + i, kColumns - 1))];
    }
  }

  // Takes from `value` what the pair holds.
  BITKILN_INLINE static u32 split_off(float& value) {
    const float high = float_from_bits(__float_as_uint(value) & 0xFFFF0000);
    const u32 pair = pair_of<Real::kBF16>(value - high, high);
    value = value - high - float_of_half<Real::kBF16>(pair, 0);
    return pair;
  }

  // Each of the lane's four columns goes into a multiplication of its own.
  BITKILN_INLINE void add_products(const float* span, int column,
                                   float (&sums)[kTiles][4][4]) const {
    BITKILN_UNROLL
    for (int step = 0; step < pieces(kOrder, 8); ++step) {
      alignas(16) float values[2][4] = {};
      load(span, 8 * step, column, values[0]);
      if (8 * step + 4 < kOrder) load(span, 8 * step + 4, column, values[1]);
      u32 signs[kTiles][4];
      BITKILN_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) {
        const u32 word = signs_[i / 4 * kSignWords + step / 4];
        signs[i / 4][i % 4] = mask_and_flip(word << (step % 4 * 4 + i % 4), 0x80008000, 0x3F803F80);
      }
      BITKILN_UNROLL
      for (int i = 0; i < (kSteps.output == Real::kF32 ? 8 : 4); ++i) {
        const u32 pairs[2] = {split_off(values[0][i % 4]), split_off(values[1][i % 4])};
        BITKILN_UNROLL
        for (int tile = 0; tile < kTiles; ++tile)
          warp_mma<Real::kBF16>(sums[tile][i % 4], signs[tile], pairs);
      }
    }
  }

  u32 signs_[kTiles * kSignWords];
};

}  // namespace bitkiln::cuda
