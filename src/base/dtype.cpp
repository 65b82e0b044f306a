#include "base/dtype.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.hpp"

namespace bitkiln {
namespace {

struct Description {
  std::string_view name;
  int size;
};

// In the order of DType.
constexpr std::array<Description, 19> kDescriptions{{
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
}};

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class T>
T load(const void* array, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(void* array, int64_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

float finite_minifloat(int code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code & ((1 << mantissa_bits) - 1);
  const int exponent = (code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude = std::ldexp(static_cast<float>(significand),
                                     (exponent == 0 ? 1 : exponent) - bias - mantissa_bits);
  return ((code >> (exponent_bits + mantissa_bits)) & 1) != 0 ? -magnitude : magnitude;
}

}  // namespace

int size_of(DType dtype) { return kDescriptions.at(static_cast<size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kDescriptions.at(static_cast<size_t>(dtype)).name; }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDescriptions.size(); ++i) {
    if (kDescriptions[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

float half_to_float(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t rest = bits & 0x7FFFU;
  if (rest >= 0x7C00) return std::bit_cast<float>(sign | 0x7F800000U | (rest & 0x3FFU) << 13);
  const uint32_t magnitude = rest < 0x400
                                 ? std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F)
                                 : (rest << 13) + ((127U - 15U) << 23);
  return std::bit_cast<float>(sign | magnitude);
}

uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000U;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7E00U;
  if (magnitude >= 65520.0F) return sign | 0x7C00U;
  // The last bit of a float near 0.5 is worth 2^-24, so this sum rounds as a subnormal half does.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7FFU);
  const uint32_t rebased = (bits & 0x7FFFFFFFU) - ((127U - 15U) << 23);
  return sign | (rebased + 0xFFFU + ((rebased >> 13) & 1U)) >> 13;
}

float bfloat_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t float_to_bfloat(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40U;
  return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

float minifloat_to_float(DType dtype, uint8_t code) {
  switch (dtype) {
    case DType::kE4M3:
      return (code & 0x7F) == 0x7F ? kNan : finite_minifloat(code, 4, 3, 7);
    case DType::kE5M2:
      return half_to_float(static_cast<uint16_t>(code << 8));
    case DType::kE4M3Fnuz:
      return code == 0x80 ? kNan : finite_minifloat(code, 4, 3, 8);
    case DType::kE5M2Fnuz:
      return code == 0x80 ? kNan : finite_minifloat(code, 5, 2, 16);
    case DType::kE8M0:
      return code == 0xFF ? kNan : std::ldexp(1.0F, code - 127);
    case DType::kE2M1Pair:
      return finite_minifloat(code, 2, 1, 1);
    default:
      fail("{} is not a float type of 8 bits or fewer", name_of(dtype));
  }
}

float load_float(DType dtype, const void* array, int64_t index) {
  switch (dtype) {
    case DType::kF16:
      return half_to_float(load<uint16_t>(array, index));
    case DType::kBF16:
      return bfloat_to_float(load<uint16_t>(array, index));
    case DType::kF32:
      return load<float>(array, index);
    case DType::kF64:
      return static_cast<float>(load<double>(array, index));
    case DType::kE4M3:
    case DType::kE5M2:
    case DType::kE4M3Fnuz:
    case DType::kE5M2Fnuz:
    case DType::kE8M0:
      return minifloat_to_float(dtype, load<uint8_t>(array, index));
    default:
      return static_cast<float>(load_integer(dtype, array, index));
  }
}

int64_t load_integer(DType dtype, const void* array, int64_t index) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8:
      return load<uint8_t>(array, index);
    case DType::kI8:
      return load<int8_t>(array, index);
    case DType::kU16:
      return load<uint16_t>(array, index);
    case DType::kI16:
      return load<int16_t>(array, index);
    case DType::kU32:
      return load<uint32_t>(array, index);
    case DType::kI32:
      return load<int32_t>(array, index);
    case DType::kU64:
    case DType::kI64:
      return load<int64_t>(array, index);
    default:
      fail("{} is not an integer type", name_of(dtype));
  }
}

void store_float(DType dtype, void* array, int64_t index, float value) {
  switch (dtype) {
    case DType::kF16:
      return store(array, index, float_to_half(value));
    case DType::kBF16:
      return store(array, index, float_to_bfloat(value));
    case DType::kF32:
      return store(array, index, value);
    default:
      fail("cannot round to {}: expected float16, bfloat16 or float32", name_of(dtype));
  }
}

}  // namespace bitkiln
