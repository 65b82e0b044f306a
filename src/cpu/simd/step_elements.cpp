// The decoder's norms, activations and softmax, each over one run of floats.
#include "cpu/simd/functions.hpp"
#include "cpu/simd/pieces.hpp"
#include "cpu/simd/step_kernels.hpp"

namespace bitkiln::cpu::BITKILN_ISA {
namespace {

// The lanes past the piece's end hold `filler`.
BITKILN_INLINE F32 read_or(const Piece& piece, const float* values, float filler) {
  const auto v = piece.read<F32>(values);
  if (piece.count == kLanes) return v;
  return lane_numbers() < static_cast<uint32_t>(piece.count) ? v : splat(filler);
}

// Replaces each piece's values by map(values, piece).
template <class Map>
BITKILN_INLINE void transform(float* values, int64_t count, Map map) {
  for_pieces(count,
             [=](const Piece& piece) { piece.write(values, map(piece.read<F32>(values), piece)); });
}

float sum_of_squares(const float* values, int64_t count) {
  F32 sums{};
  for_pieces(count, [&](const Piece& piece) {
    const auto v = piece.read<F32>(values);
    sums = fma(v, v, sums);
  });
  return sum_of_lanes(sums);
}

void weigh(float* values, int64_t count, float factor, float offset, const float* weights) {
  transform(values, count, [=](F32 v, const Piece& piece) {
    return v * factor * (piece.read<F32>(weights) + offset);
  });
}

void add_scaled(float* values, int64_t count, float factor, const float* addends) {
  transform(values, count, [=](F32 v, const Piece& piece) {
    return fma(piece.read<F32>(addends), splat(factor), v);
  });
}

void add_products(float* values, int64_t count, const float* left, const float* right) {
  transform(values, count, [=](F32 v, const Piece& piece) {
    return fma(piece.read<F32>(left), piece.read<F32>(right), v);
  });
}

void rotate_halves(float* values, int64_t count, const float* table) {
  const int64_t half = count / 2;
  for_pieces(half, [=](const Piece& piece) {
    const auto low = piece.read<F32>(values);
    const auto high = piece.read<F32>(values + half);
    const auto cosines = piece.read<F32>(table);
    const auto sines = piece.read<F32>(table + half);
    piece.write(values, fnma(high, sines, low * cosines));
    piece.write(values + half, fma(low, sines, high * cosines));
  });
}

void activate(float* values, int64_t count, const float* ups, Activation kind, float alpha,
              float limit) {
  const auto join = [=](auto of) {
    transform(values, count, [=](F32 gate, const Piece& piece) {
      return of(gate, ups != nullptr ? piece.read<F32>(ups) : splat(1.0F));
    });
  };
  switch (kind) {
    case Activation::kSilu:
      return join([](F32 gate, F32 up) { return gate / (1 + exp(-gate)) * up; });
    case Activation::kGelu:
      return join([](F32 gate, F32 up) { return gate * normal_cdf(gate) * up; });
    case Activation::kGeluTanh:
      // (1 + tanh(t)) / 2 is sigmoid(2t), and the factor is 2 · sqrt(2 / π).
      return join([](F32 gate, F32 up) {
        return gate * sigmoid(1.59576912F * gate * (1 + 0.044715F * gate * gate)) * up;
      });
    case Activation::kRelu:
      return join([](F32 gate, F32 up) { return max(F32{}, gate) * up; });
    case Activation::kClampedSwiglu:
      return join([=](F32 gate, F32 up) {
        gate = min(splat(limit), gate);
        return gate * sigmoid(alpha * gate) * (min(splat(limit), max(splat(-limit), up)) + 1);
      });
  }
}

void gate(float* values, int64_t count, const float* gates) {
  transform(values, count,
            [=](F32 v, const Piece& piece) { return v * sigmoid(piece.read<F32>(gates)); });
}

void soft_cap(float* values, int64_t count, float cap) {
  transform(values, count,
            [=, inverse = 1 / cap](F32 v, const Piece&) { return cap * tanh(v * inverse); });
}

float largest(const float* values, int64_t count) {
  constexpr float kInfinity = __builtin_inff();
  F32 peaks = splat(-kInfinity);
  I32 magnitudes{};
  for_pieces(count, [&](const Piece& piece) {
    const F32 v = read_or(piece, values, -kInfinity);
    peaks = max(v, peaks);
    magnitudes = max(magnitudes, magnitude_bits(v));
  });
  BITKILN_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    peaks = max(peaks, swap_lanes(peaks, distance));
  }
  return largest_magnitude(magnitudes) <= kInfinity ? peaks[0] : __builtin_nanf("");
}

int64_t find(const float* values, int64_t count, float value) {
  const bool is_nan = __builtin_isnan(value);
  constexpr int kBlock = 16 * kLanes;
  int64_t index = 0;
  for (; index + kBlock <= count; index += kBlock) {
    I32 found{};
    BITKILN_UNROLL
    for (int i = 0; i < kBlock; i += kLanes) {
      const auto v = load<F32>(values + index + i);
      found |= is_nan ? magnitude_bits(v) > 0x7F800000 : v == value;
    }
    if (largest_magnitude(found & 0x3F800000) != 0) break;
  }
  while (is_nan ? !__builtin_isnan(values[index]) : values[index] != value) ++index;
  return index;
}

float exponentiate(float* values, int64_t count, float peak) {
  F32 sums{};
  for_pieces(count, [&](const Piece& piece) {
    const F32 weights = exp(read_or(piece, values, -__builtin_inff()) - peak);
    piece.write(values, weights);
    sums += weights;
  });
  return sum_of_lanes(sums);
}

}  // namespace

extern const ElementKernels kElementKernels{
    .sum_of_squares = sum_of_squares,
    .weigh = weigh,
    .add_scaled = add_scaled,
    .add_products = add_products,
    .rotate_halves = rotate_halves,
    .activate = activate,
    .gate = gate,
    .soft_cap = soft_cap,
    .largest = largest,
    .find = find,
    .exponentiate = exponentiate,
};

}  // namespace bitkiln::cpu::BITKILN_ISA
