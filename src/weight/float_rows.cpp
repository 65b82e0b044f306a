#include "weight/float_rows.hpp"

#include <cstring>

#include "base/vectorized.hpp"

#ifdef BITKILN_AVX2
#include <immintrin.h>
#endif

namespace bitkiln {
namespace {

// Each of these takes as much of a row as fills whole vectors, and returns how much that was.
#ifdef BITKILN_AVX2

constexpr size_t kPrefetchElements = 2048;  // the hardware does not fetch across pages

[[BITKILN_AVX2]] size_t widen_vectors(const uint16_t* source, DType dtype, std::span<float> out) {
  size_t i = 0;
  for (; i + 8 <= out.size(); i += 8) {
    __builtin_prefetch(source + i + kPrefetchElements);
    const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i));
    _mm256_storeu_ps(&out[i], dtype == DType::kF16 ? _mm256_cvtph_ps(narrow)
                                                   : _mm256_castsi256_ps(_mm256_slli_epi32(
                                                         _mm256_cvtepu16_epi32(narrow), 16)));
  }
  return i;
}

[[BITKILN_AVX2]] __m256i to_bfloat(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7FFF));
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  return _mm256_srli_epi32(_mm256_or_si256(rounded, is_nan), 16);
}

[[BITKILN_AVX2]] size_t narrow_vectors(std::span<const float> values, DType dtype, uint16_t* out) {
  size_t i = 0;
  for (; i + 16 <= values.size(); i += 16) {
    const __m256 low = _mm256_loadu_ps(&values[i]);
    const __m256 high = _mm256_loadu_ps(&values[i + 8]);
    const __m256i narrow =
        dtype == DType::kF16
            ? _mm256_set_m128i(_mm256_cvtps_ph(high, 0), _mm256_cvtps_ph(low, 0))
            : _mm256_permute4x64_epi64(_mm256_packus_epi32(to_bfloat(low), to_bfloat(high)), 0xD8);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), narrow);
  }
  return i;
}

// Up to 4 bits, the values fit two registers.
[[BITKILN_AVX2]] size_t look_up_vectors(const uint8_t* bytes, int bits, const CodeValues& values,
                                        std::span<float> out) {
  const __m256 low = _mm256_loadu_ps(values.data());
  const __m256 high = _mm256_loadu_ps(values.data() + 8);
  const __m256i shifts =
      _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(bits));
  const __m256i mask = _mm256_set1_epi32((1 << bits) - 1);
  size_t i = 0;
  for (const size_t stream_bytes = out.size() / 8 * bits; i / 8 * bits + 4 <= stream_bytes;
       i += 8) {
    int32_t octet = 0;
    std::memcpy(&octet, bytes + i / 8 * bits, 4);
    const __m256i codes =
        _mm256_and_si256(_mm256_srlv_epi32(_mm256_set1_epi32(octet), shifts), mask);
    _mm256_storeu_ps(&out[i], _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes),
                                               _mm256_permutevar8x32_ps(high, codes),
                                               _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28))));
  }
  return i;
}

#endif

// Eight fields fill kBits whole bytes.
template <int kBits>
void look_up_octets(const uint8_t* bytes, const float* values, std::span<float> out) {
  const auto look_up = [&](size_t first, size_t count) {
    uint64_t octet = 0;
    std::memcpy(&octet, bytes + first / 8 * kBits, (count * kBits + 7) / 8);
    for (size_t j = 0; j < count; ++j) {
      out[first + j] =
          values[kBits == 8 ? bytes[first + j] : octet >> (j * kBits) & ((1U << kBits) - 1)];
    }
  };
  size_t i = 0;
  for (; i + 8 <= out.size(); i += 8) look_up(i, 8);
  look_up(i, out.size() % 8);
}

}  // namespace

void load_floats(const Tensor& tensor, int64_t first, std::span<float> out) {
  const DType dtype = tensor.dtype();
  if (dtype == DType::kF32) {
    std::copy_n(tensor.data<float>() + first, out.size(), out.begin());
    return;
  }
  const uint16_t* source = tensor.data<uint16_t>() + first;
  size_t i = 0;
#ifdef BITKILN_AVX2
  if (has_avx2()) i = widen_vectors(source, dtype, out);
#endif
  const auto widen = dtype == DType::kF16 ? half_to_float : bfloat_to_float;
  for (; i < out.size(); ++i) out[i] = widen(source[i]);
}

void store_floats(std::span<const float> values, DType dtype, void* out) {
  if (dtype == DType::kF32) {
    std::memcpy(out, values.data(), values.size_bytes());
    return;
  }
  auto* narrow = static_cast<uint16_t*>(out);
  size_t i = 0;
#ifdef BITKILN_AVX2
  if (has_avx2()) i = narrow_vectors(values, dtype, narrow);
#endif
  const auto round = dtype == DType::kF16 ? float_to_half : float_to_bfloat;
  for (; i < values.size(); ++i) narrow[i] = round(values[i]);
}

void look_up_fields(const void* stream, int bits, const CodeValues& values, std::span<float> out) {
  constexpr std::array kByWidth{look_up_octets<1>, look_up_octets<2>, look_up_octets<3>,
                                look_up_octets<4>, look_up_octets<5>, look_up_octets<6>,
                                look_up_octets<7>, look_up_octets<8>};
  const auto* bytes = static_cast<const uint8_t*>(stream);
  size_t done = 0;
#ifdef BITKILN_AVX2
  if (bits <= 4 && has_avx2()) done = look_up_vectors(bytes, bits, values, out);
#endif
  kByWidth.at(bits - 1)(bytes + done / 8 * bits, values.data(), out.subspan(done));
}

}  // namespace bitkiln
