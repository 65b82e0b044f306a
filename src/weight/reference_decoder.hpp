#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "weight/float_rows.hpp"
#include "weight/weight.hpp"

namespace bitkiln {

// The rows of a weight's inner matrix V. A decoder serves one thread; copy it for another.
class RowDecoder {
 public:
  explicit RowDecoder(const Weight& weight);

  // `row` has an entry for each column.
  void decode(int64_t channel, std::span<float> row);

 private:
  // Consecutive columns of one group.
  struct Stretch {
    int32_t end;
    int32_t group;
  };

  void decode_fields(int64_t channel, std::span<float> row) const;
  void decode_trellis(int64_t channel, std::span<float> row) const;
  void load_groups(int64_t channel);
  template <class Apply>
  void apply_groups(std::span<float> row, const Apply& apply) const;
  void add_offsets(std::span<float> row) const;
  void apply_rounding(std::span<float> row) const;

  const Weight& weight_;
  std::vector<CodeValues> code_values_;  // for each run, less its zero point
  CodeValues scale_values_;              // for scales of one byte
  CodeValues offset_values_;
  std::vector<Stretch> stretches_;  // none if they would be too short for vectors

  // Of the current channel, by group.
  std::vector<float> scales_;
  std::vector<float> zero_points_;
  std::vector<float> offsets_;  // empty if the weight has none
};

}  // namespace bitkiln
