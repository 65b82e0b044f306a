#pragma once

#include "cuda/kernels/ptx/ptx.cuh"
#include "cuda/kernels/ptx/real_array.cuh"

// Evenly spaced runs of consecutive entries in global memory. Where they are `whole` (aligned, and
// each all inside the array or all outside) one instruction moves up to 16 bytes.
namespace bitkiln::cuda {

template <Real kType, int kLength>
struct StoredRun {
  static constexpr int kWords = kType == Real::kF32 ? kLength : kLength / 2;
  alignas(kWords < 4 ? 4 * kWords : 16) u32 words[kWords];

  BITKILN_INLINE float operator[](int i) const {
    if constexpr (kType == Real::kF32) {
      return float_from_bits(words[i]);
    } else {
      return float_of_half<kType>(words[i / 2], i % 2);
    }
  }
};

// Loaded, but not yet converted: nothing waits for them until an entry is used.
template <Real kType, int kLength, int kCount>
struct StoredRuns {
  StoredRun<kType, kLength> runs[kCount];

  BITKILN_INLINE float operator[](int i) const { return runs[i / kLength][i % kLength]; }
};

// Run i starts at entry first + i·pitch. Only its first present(i) entries are read, and the others
// are zeros. With kOnce they go past L1, and so leave the tables there.
template <Real kType, int kLength, int kCount, bool kOnce = false, class Present>
BITKILN_INLINE StoredRuns<kType, kLength, kCount> load_runs(const void* array, i64 first, i64 pitch,
                                                            bool whole, const Present& present) {
  using Run = StoredRun<kType, kLength>;
  StoredRuns<kType, kLength, kCount> loaded{};
  if (whole) {
    BITKILN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (present(i) <= 0) continue;
      const char* address = address_of(array, kType, first + i * pitch);
      if constexpr (kOnce && Run::kWords == 4) {
        const uint4 words = __ldcg(reinterpret_cast<const uint4*>(address));
        loaded.runs[i] = {{words.x, words.y, words.z, words.w}};
      } else {
        loaded.runs[i] = *reinterpret_cast<const Run*>(address);
      }
    }
    return loaded;
  }
  BITKILN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const char* address = address_of(array, kType, first + i * pitch);
    BITKILN_UNROLL
    for (int j = 0; j < kLength; ++j) {
      const bool wanted = j < present(i);
      if constexpr (kType == Real::kF32) {
        loaded.runs[i].words[j] = wanted ? reinterpret_cast<const u32*>(address)[j] : 0;
      } else {
        const u32 bits = wanted ? reinterpret_cast<const unsigned short*>(address)[j] : 0;
        loaded.runs[i].words[j / 2] |= bits << 16 * (j % 2);
      }
    }
  }
  return loaded;
}

template <Real kType, int kLength, int kCount, class Present>
BITKILN_INLINE void store_runs(void* array, i64 first, i64 pitch, bool whole,
                               const Present& present, const float (&values)[kCount * kLength]) {
  using Run = StoredRun<kType, kLength>;
  if (whole) {
    BITKILN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float* own = values + i * kLength;
      Run run;
      BITKILN_UNROLL
      for (int word = 0; word < Run::kWords; ++word) {
        if constexpr (kType == Real::kF32) {
          run.words[word] = __float_as_uint(own[word]);
        } else {
          run.words[word] = pair_of<kType>(own[2 * word], own[2 * word + 1]);
        }
      }
      char* address = const_cast<char*>(address_of(array, kType, first + i * pitch));
      if (present(i) > 0) *reinterpret_cast<Run*>(address) = run;
    }
    return;
  }
  BITKILN_UNROLL
  for (int i = 0; i < kCount * kLength; ++i) {
    if (i % kLength < present(i / kLength))
      store_real<kType>(array, first + i / kLength * pitch + i % kLength, values[i]);
  }
}

}  // namespace bitkiln::cuda
