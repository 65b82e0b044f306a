#pragma once

#include <cstdint>
#include <vector>

#include "base/threads.hpp"
#include "weight/lowering/matrix.hpp"

namespace bitkiln {

// Where a Weight's columns and groups go in its Matrix: each run of codes becomes one segment, with
// its columns sorted by group, and each group either padded to whole units or dealt out among
// ragged blocks.
struct Arrangement {
  std::vector<Segment> segments;
  std::vector<int32_t> column_of_slot;  // -1 for padding
  std::vector<int32_t> group_of_unit;   // -1 for padding
  std::vector<uint8_t> unit_in_block;   // of each slot, if the matrix is ragged

  std::vector<int32_t> unit_of_slot() const;
};

// The last two arguments are those of lower().
Arrangement arrange(const Weight& weight, int slot_multiple, int ragged_grain);

// The words of the matrix, from the weight's codes.
Tensor words_by_slot(const Codes& codes, const Arrangement& arrangement, const Threads& threads);

// The inverse. Of `codes`, it needs only the runs.
Tensor words_by_column(const Codes& codes, const Arrangement& arrangement, const Tensor& by_slot,
                       const Threads& threads);

}  // namespace bitkiln
