#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace bitkiln {

enum class DType : uint8_t {
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE8M0,
  kE2M1Pair,  // two 4-bit floats in a byte, the first in the low nibble
};

int size_of(DType dtype);

// torch's names: "float16", "float8_e4m3fn", ...
std::string_view name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

// Conversions keep subnormals, infinities and NaN, and round to nearest with ties to even.
float half_to_float(uint16_t bits);
uint16_t float_to_half(float value);
float bfloat_to_float(uint16_t bits);
uint16_t float_to_bfloat(float value);
inline float round_to_half(float value) { return half_to_float(float_to_half(value)); }

// The value of one code of an 8-bit float type, or of one nibble of kE2M1Pair.
float minifloat_to_float(DType dtype, uint8_t code);

// Element `index` of an array of any type but kE2M1Pair. The array need not be aligned.
float load_float(DType dtype, const void* array, int64_t index);

// The same for an array of integers.
int64_t load_integer(DType dtype, const void* array, int64_t index);

// Rounds `value` into element `index` of an array of kF16, kBF16 or kF32.
void store_float(DType dtype, void* array, int64_t index, float value);

}  // namespace bitkiln
