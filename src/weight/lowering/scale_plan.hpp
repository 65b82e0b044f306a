#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/threads.hpp"
#include "weight/lowering/arrangement.hpp"

// How a Weight's tables of scales, offsets and zero points become those of its Matrix, and back.
namespace bitkiln {

struct ScalePlan {
  ScaleKind kind = ScaleKind::kNone;
  bool copied = false;  // the matrix has the weight's own entries, and not their products
  bool whole = false;   // and it has all of them, so no original is kept

  // Whether the matrix has all of the weight's tensor of this name (see fields.hpp).
  bool holds(std::string_view tensor) const;
};

// The weight's tensors may be outlines.
ScalePlan plan_scales(const Weight& weight, const std::vector<Segment>& segments,
                      const std::vector<int32_t>& group_of_unit);

// What the plan leaves to be applied to each channel's sum. Empty if every factor is 1.
std::vector<float> channel_factors_of(const Weight& weight, const ScalePlan& plan);

// Fills in all the tables of a matrix that has its format.
void lower_tables(const Weight& weight, const ScalePlan& plan,
                  const std::vector<int32_t>& group_of_unit, Matrix& matrix,
                  const Threads& threads);

// The inverse, for the tensors that the plan holds.
void raise_tables(const Matrix& matrix, const ScalePlan& plan,
                  const std::vector<int32_t>& group_of_unit, Weight& weight,
                  const Threads& threads);

}  // namespace bitkiln
