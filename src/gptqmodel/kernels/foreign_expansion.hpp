#pragma once

#include "gptqmodel/kernels/foreign_matrix.hpp"

namespace bitkiln::cuda {

// Writes W, rounded once.
struct Expand {
  static constexpr const char* kName = "Expand";
  static constexpr int kTaskColumns = 16;  // which share a group
  static constexpr int kTaskChannels = 256;
  static constexpr int kMostThreads = kTaskChannels;

  ForeignMatrix matrix;
  void* out;
  i64 column_stride;
  i64 channel_stride;
  Real type;

  constexpr int across() const { return pieces(matrix.channels, kTaskChannels); }
  constexpr int tasks() const { return pieces(matrix.columns, kTaskColumns) * across(); }
  constexpr int threads() const { return kMostThreads; }
  constexpr int near_bytes() const { return 0; }

  template <class Team>
  BITKILN_INLINE void run(const ForeignFormat& format, const Team& team, int task) const {
    team.for_each(threads(), [&](int member) {
      const int first = task / across() * kTaskColumns;
      const int n = task % across() * kTaskChannels + member;
      if (n >= matrix.channels) return;
      float values[kTaskColumns];
      read(format, team, first, n, values);
      BITKILN_UNROLL
      for (int i = 0; i < kTaskColumns; ++i) {
        if (first + i >= matrix.columns) continue;
        team.store(out, type, (first + i) * column_stride + n * channel_stride, values[i]);
      }
    });
  }

  template <class Team>
  BITKILN_INLINE void read(const ForeignFormat& format, const Team& team, int first, int n,
                           float* values) const {
    const RecordFormat& record = format.record;
    const int group = first / matrix.group_size;
    const auto entry = [&](const ForeignTable& table) {
      return team.load(table.data, table.type, table.index(group, n));
    };
    const float scale = record.scales == ScaleKind::kNone ? 1 : entry(matrix.scales);
    const float offset = record.has_offsets ? entry(matrix.zeros) : 0;
    const int zero_point = record.has_zero_points
                               ? zero_point_at(matrix.zeros, record.bits, group, n)
                               : record.zero_point;
    BITKILN_UNROLL
    for (int i = 0; i < kTaskColumns; ++i) {
      const u32 k = first + i;
      if (format.order == CodeOrder::kTrellis) {  // whose tiles are whole
        values[i] = team.trellis_value(trellis_state_at(matrix, record.bits, k, n));
      } else {
        const int code = first + i < matrix.columns ? code_at(format, matrix, k, n) : 0;
        values[i] = (code - zero_point) * scale + offset;
      }
    }
  }
};

}  // namespace bitkiln::cuda
