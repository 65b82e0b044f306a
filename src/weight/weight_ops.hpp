#pragma once

#include <cstdint>
#include <span>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "weight/weight.hpp"

// Cutting and joining weights without changing a value. Results may share tensors with arguments.
namespace bitkiln {

// Outputs (dim 0) or inputs (dim 1) [start, stop). A cut of the inputs leaves the bias with the
// shard that starts at 0. If a transform forbids the cut, the Error names the cuts that work.
// Codes that are an outline stay one.
Weight shard(const Weight& weight, int dim, int64_t start, int64_t stop, const Threads& threads);

// Channels (dim 0) or columns (dim 1) [begin, end), unchecked.
Codes shard(Codes codes, int dim, int64_t begin, int64_t end, const Threads& threads);

// Entries [begin, end) of axis 0 or 1. An absent tensor stays absent, and an outline an outline.
Tensor sliced(const Tensor& tensor, size_t axis, int64_t begin, int64_t end);

// These outputs, in this order. Throws if a transform mixes them.
Weight select_outputs(const Weight& weight, std::span<const int32_t> outputs);

// The same values, in a form that also has what `other` needs: a table of zero points, a
// permutation, or scales in float32. Weights of one format can differ in these by chance, such as
// an expert that calibration never reached, and a stack of experts needs them all alike.
Weight generalized(Weight weight, const Weight& other);

class CannotConcat : public Error {
 public:
  using Error::Error;
};

// One weight with the outputs of each part in turn. If the parts do not treat their inputs alike,
// CannotConcat names the part and the difference.
Weight concat(std::span<const Weight> parts);

}  // namespace bitkiln
