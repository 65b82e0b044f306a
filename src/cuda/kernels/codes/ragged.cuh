#pragma once

// Gives a lane its copies of a ragged record's scales and zero points. It needs decode.cuh.
namespace bitkiln::cuda {

// Makes entry `unit` of a row's table in memory the entry `copy` of the lane's.
template <int kBytes, class Memory>
BITKILN_INLINE void copy_entry(const Memory& memory, u32 table, u32 unit, int copy, u32* words) {
  if constexpr (kBytes >= 4) {
    memory.template load<kBytes>(words + copy * kBytes / 4, table + unit * kBytes);
  } else if constexpr (kBytes > 0) {
    u32 entry = 0;
    memory.template load<kBytes>(&entry, table + unit * kBytes);
    const int place = copy * kBytes;
    words[place / 4] = place % 4 == 0 ? entry : words[place / 4] + (entry << 8 * (place % 4));
  }
}

// `start` is the record's address in `memory`.
template <RecordFormat kFormat, class Memory>
BITKILN_INLINE void read_ragged_tables(const Memory& memory, u32 start, int lane,
                                       LaneRecord<kFormat>& record) {
  constexpr int kScaleBytes = 2 * kFormat.scale_bits() / 8;
  constexpr int kZeroBytes = 2 * kFormat.zero_bits() / 8;
  constexpr u32 kLast = kFormat.units() - 1;
  const u32 row = lane / 4 * kFormat.units();
  const u32 scales = start + kFormat.scales_offset() + row * kScaleBytes;
  const u32 zeros = start + kFormat.zeros_offset() + row * kZeroBytes;
  u32 marks[2];
  memory.template load<8>(marks, start + kFormat.marks_offset());
  BITKILN_UNROLL
  for (int copy = 0; copy < kFormat.lane_units(); ++copy) {
    const u32 passed = marks[copy / 8] << (3 - lane % 4) << (28 - copy % 8 * 4);
    const u32 counted = count_ones(passed) + (copy >= 8 ? count_ones(marks[0]) : 0);
    const u32 unit = counted < kLast ? counted : kLast;  // a stale record has any marks
    copy_entry<kScaleBytes>(memory, scales, unit, copy, record.scales);
    copy_entry<kZeroBytes>(memory, zeros, unit, copy, record.zeros);
    u32& units = record.copied_units[copy / 4];
    units = copy % 4 == 0 ? unit : units + (unit << 8 * (copy % 4));
  }
}

}  // namespace bitkiln::cuda
