#pragma once

#include "gptqmodel/kernels/foreign_matrix.hpp"

namespace bitkiln::cuda {

// A vector that the kernels want in fp32, and in plain order.
struct Widening {
  ForeignTable from;
  float* to = nullptr;
  int count = 0;  // 0 if there is no such vector
  float factor = 1;
};

// Writes all that a multiplication needs besides the codes. A task takes one strip.
struct ArrangeTables {
  static constexpr const char* kName = "ArrangeTables";
  static constexpr int kWidenings = 4;
  static constexpr int kMostThreads = 1024;

  ForeignMatrix matrix;
  char* tables;
  float* normalizers;
  Widening widenings[kWidenings];
  const int* given_sources;  // [columns], or null
  int* sources;              // the same, padded to whole blocks

  constexpr int tasks() const { return matrix.strips(); }
  constexpr int threads() const {
    return 8 * matrix.blocks() < kMostThreads ? aligned(8 * matrix.blocks(), kLanes) : kMostThreads;
  }
  constexpr int near_bytes() const { return kStripChannels * 4; }

  template <class Team>
  BITKILN_INLINE void run(const ForeignFormat& format, const Team& team, int strip) const {
    copy_vectors(team, strip);
    if (format.record.scales == ScaleKind::kNone) return;
    auto* peaks = static_cast<u32*>(team.near_memory());
    team.for_each(kStripChannels, [&](int row) { peaks[row] = 0; });
    team.sync();
    team.for_each(8 * matrix.blocks(),
                  [&](int i) { arrange_rows(format.record, team, strip, i / 8, i % 8, peaks); });
    team.sync();
    team.for_each(kStripChannels, [&](int row) {
      const int channel = strip * kStripChannels + row;
      if (channel < matrix.channels) normalizers[channel] = team.from_bits(normalizer(peaks[row]));
    });
  }

  // As in cuda/normalizers.cpp, and negative, since no task knows whether the whole matrix can
  // fold.
  static constexpr u32 normalizer(u32 peak) {
    constexpr int kLimit = 100;
    const int exponent = peak == 0 ? 0 : static_cast<int>(peak >> 23) - 126;
    const int limited = exponent > kLimit ? kLimit : exponent < -kLimit ? -kLimit : exponent;
    return 0x80000000U | (127 - limited) << 23;
  }

  // The larger of `peak` and the magnitude of a float, both as bits. Only finite ones count.
  static constexpr u32 raised(u32 peak, u32 bits) {
    const u32 magnitude = bits & 0x7FFFFFFF;
    return magnitude > peak && magnitude < 0x7F800000 ? magnitude : peak;
  }

  template <class Team>
  BITKILN_INLINE void copy_vectors(const Team& team, int task) const {
    const auto for_share = [&](int count, const auto& body) {
      const int share = pieces(count, tasks());
      team.for_each(share, [&](int i) {
        if (task * share + i < count) body(task * share + i);
      });
    };
    BITKILN_UNROLL
    for (const Widening& vector : widenings) {
      if (vector.count == 0) continue;
      for_share(vector.count, [&](int i) {
        vector.to[i] =
            vector.factor * team.load(vector.from.data, vector.from.type, vector.from.index(0, i));
      });
    }
    if (given_sources == nullptr) return;
    for_share(matrix.blocks() * kBlockSlots,
              [&](int slot) { sources[slot] = slot < matrix.columns ? given_sources[slot] : -1; });
  }

  // The fields of one record that are for `row` and `row + 8`. Padding gets zeros.
  template <class Team>
  BITKILN_INLINE void arrange_rows(const RecordFormat& record, const Team& team, int strip,
                                   int block, int row, u32* peaks) const {
    constexpr int kMostFields = 2 * kBlockSteps;
    constexpr float kLargestCode = 256;  // an offset may be as large as any weight
    const Real type = record.scales == ScaleKind::kF16 ? Real::kF16 : Real::kBF16;
    float scales[kMostFields] = {};
    float offsets[kMostFields] = {};
    u32 zero_points[kMostFields] = {};
    BITKILN_UNROLL
    for (int i = 0; i < kMostFields; ++i) {
      const int slot = block * kBlockSlots + i / 2 * record.unit;
      const int channel = strip * kStripChannels + row + i % 2 * 8;
      if (i >= 2 * record.units() || slot >= matrix.columns || channel >= matrix.channels) continue;
      const int group = slot / matrix.group_size;
      const ForeignTable& zeros = matrix.zeros;
      scales[i] = team.load(matrix.scales.data, type, matrix.scales.index(group, channel));
      if (record.has_offsets) {
        offsets[i] = team.load(zeros.data, zeros.type, zeros.index(group, channel));
      }
      if (record.has_zero_points)
        zero_points[i] = zero_point_at(zeros, record.bits, group, channel);
    }

    char* own_scales = tables + (i64{block} * matrix.strips() + strip) * record.tail_bytes();
    auto* own_zeros =
        reinterpret_cast<unsigned char*>(own_scales + record.table_bytes(record.scale_bits()));
    u32 peak[2] = {};
    BITKILN_UNROLL
    for (int i = 0; i < kMostFields; ++i) {
      if (i >= 2 * record.units()) continue;
      const int field = record.table_index(row + i % 2 * 8, i / 2);
      team.store(own_scales, type, field, scales[i]);
      if (record.has_offsets) team.store(own_zeros, type, field, offsets[i]);
      if (record.zero_bits() == 8) own_zeros[field] = zero_points[i];
      if (record.zero_bits() == 4 && i % 2 == 0) {
        own_zeros[field / 2] = zero_points[i] | zero_points[i + 1] << 4;
      }
      peak[i % 2] = raised(raised(peak[i % 2], team.bits_of(scales[i])),
                           team.bits_of(offsets[i] / kLargestCode));
    }
    team.raise(peaks + row, peak[0]);
    team.raise(peaks + row + 8, peak[1]);
  }
};

}  // namespace bitkiln::cuda
