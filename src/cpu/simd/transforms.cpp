// The two factors of a Hadamard transform, and plane rotations.
#include "cpu/simd/kernels.hpp"
#include "cpu/simd/pieces.hpp"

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
  for_pieces(count, [=](const Piece& piece) {
    piece.write(values, butterflies_in_lanes(piece.read<F32>(values), block));
  });
}

constexpr int kMixedRows = 4;  // divides every order

// kMixedRows rows of the result, kCount values of type T (a vector or a float) wide.
template <class T, int kCount>
BITKILN_INLINE void mix_tile(const float* values, int order, int64_t length, const float* weights,
                             float* result) {
  constexpr int64_t kStep = sizeof(T) / sizeof(float);
  T sums[kMixedRows * kCount] = {};
  for (int c = 0; c < order; ++c, values += length, weights += order) {
    BITKILN_UNROLL
    for (int i = 0; i < kMixedRows * kCount; ++i) {
      const T value = load<T>(values + i % kCount * kStep);
      const float weight = weights[i / kCount];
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

void mix(const float* values, int order, int64_t length, const float* weights, float* result) {
  constexpr int64_t kPair = int64_t{2} * kLanes;
  for (int a = 0; a < order;
       a += kMixedRows, weights += kMixedRows, result += kMixedRows * length) {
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

// Σ coefficients[i] · x^i
template <int kCount>
BITKILN_INLINE F32 polynomial(F32 x, const float (&coefficients)[kCount]) {
  F32 sum = splat(coefficients[kCount - 1]);
  BITKILN_UNROLL
  for (int i = kCount - 2; i >= 0; --i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// The C library takes longer over a layer's angles than a few rows take to rotate.
void sines_and_cosines(float* angles, int64_t count, float* cosines) {
  for_pieces(count, [=](const Piece& piece) {
    const auto angle = piece.read<F32>(angles);
    // Two floats hold enough of π / 2 for the turns of any angle below this.
    if (!(largest_magnitude(magnitude_bits(angle)) < 0x1p16F)) {
      for (int i = 0; i < piece.count; ++i) {
        cosines[piece.first + i] = __builtin_cosf(angle[i]);
        angles[piece.first + i] = __builtin_sinf(angle[i]);
      }
      return;
    }
    constexpr double kQuarter = 1.57079632679489661923;
    constexpr auto kHigh = static_cast<float>(kQuarter);
    const F32 quarters = round(angle * (1 / kHigh));
    const F32 rest = fnma(quarters, splat(static_cast<float>(kQuarter - kHigh)),
                          fnma(quarters, splat(kHigh), angle));
    // Taylor's series, whose next terms are below 2^-24 within an eighth of a turn.
    const F32 sine =
        rest * polynomial(rest * rest, {1, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880});
    const F32 cosine =
        polynomial(rest * rest, {1, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320});
    const auto quadrant = as<U32>(__builtin_convertvector(quarters, I32));
    const auto odd = (quadrant & 1) != 0;
    piece.write(angles, as<U32>(odd ? cosine : sine) ^ (quadrant & 2) << 30);
    piece.write(cosines, as<U32>(odd ? sine : cosine) ^ ((quadrant + 1) & 2) << 30);
  });
}

void transpose(const float* source, int64_t source_stride, float* destination,
               int64_t destination_stride) {
  for (int row = 0; row < kTile; row += kLanes) {
    for (int column = 0; column < kTile; column += kLanes) {
      F32 v[kLanes];
      BITKILN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        v[i] = load<F32>(source + (row + i) * source_stride + column);
      // Each step exchanges one bit of the vector's number with the same bit of the lane's.
      BITKILN_UNROLL
      for (uint32_t bit = 1; bit < kLanes; bit *= 2) {
        const auto upper = (lane_numbers() & bit) != 0;
        BITKILN_UNROLL
        for (uint32_t i = 0; i < kLanes; ++i) {
          if ((i & bit) != 0) continue;
          const F32 crossing = swap_lanes(upper ? v[i] : v[i + bit], bit);
          v[i] = upper ? crossing : v[i];
          v[i + bit] = upper ? v[i + bit] : crossing;
        }
      }
      BITKILN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        store(destination + (column + i) * destination_stride + row, v[i]);
    }
  }
}

// Two places in a tile, and the angle that they turn by.
struct Plane {
  int64_t first;
  int64_t second;
  int64_t pair;  // the place of the pair's sums
  F32 cosine;
  F32 sine;

  BITKILN_INLINE void turn(float* tile) const {
    const auto a = load<F32>(tile + first);
    const auto b = load<F32>(tile + second);
    store(tile + first, fma(b, sine, a * cosine));
    store(tile + second, fnma(a, sine, b * cosine));
  }
};

template <class Visit>
[[gnu::flatten]] inline void for_planes(RotationRound round, Visit visit) {
  for (int64_t base = 0, pair = 0; base < round.columns; base += round.group) {
    for (; 2 * pair < base + round.group; ++pair) {
      const int64_t first = (base + round.pairs[2 * pair]) * kTile;
      const int64_t second = (base + round.pairs[2 * pair + 1]) * kTile;
      const F32 cosine = splat(round.cosines[pair]);
      const F32 sine = splat(round.sines[pair]);
      BITKILN_UNROLL
      for (int r = 0; r < kTile; r += kLanes) {
        visit(Plane{first + r, second + r, pair * kTile + r, cosine, sine});
      }
    }
  }
}

void rotate(const RotationRound& round, float* tile) {
  for_planes(round, [=](const Plane& plane) { plane.turn(tile); });
}

void unrotate(const RotationRound& round, float* values, float* gradients, float* angle_sums) {
  for_planes(round, [=](Plane plane) {
    auto sum = load<F32>(angle_sums + plane.pair);
    sum = fma(load<F32>(gradients + plane.first), load<F32>(values + plane.second), sum);
    sum = fnma(load<F32>(gradients + plane.second), load<F32>(values + plane.first), sum);
    store(angle_sums + plane.pair, sum);
    plane.sine = -plane.sine;
    plane.turn(values);
    plane.turn(gradients);
  });
}

}  // namespace

extern const TransformKernels kTransformKernels{sylvester, mix,    sines_and_cosines,
                                                transpose, rotate, unrotate};

}  // namespace bitkiln::cpu::BITKILN_ISA
