#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/threads.hpp"
#include "weight/lowering/matrix.hpp"
#include "weight/weight.hpp"

// A Weight is lowered to a Matrix, which each backend lays out in its own way, and a few small side
// tables, which are the same for all. A packed weight is the side tables followed by the matrix.
namespace bitkiln {

// The place of one side table in a packed weight.
template <class T>
struct SideTable {
  int64_t offset = -1;

  explicit operator bool() const { return offset >= 0; }

  // The table's address, or null if there is none. `packed` may be a device pointer.
  const T* in(const std::byte* packed) const {
    return offset < 0 ? nullptr : reinterpret_cast<const T*>(packed + offset);
  }
};

// Everything about a lowered weight but its numbers, so equal layers have equal blueprints. A row
// of y is made by these steps, each skipped if its table or transform is absent:
//
//   1. pad x with zeros to columns(), and multiply it by input_scales
//   2. outline.before.hadamard, then outline.before.rotations (pairs and cos_sin)
//   3. gather it into slots by source_of_slot, or else pad it with zeros to matrix.slots()
//   4. outline.before.rounds_to_int8
//   5. multiply by the matrix, then by channel_factors
//   6. outline.after.hadamard, then multiply by output_scales
//   7. keep the first out_features entries, and add the bias
struct Blueprint {
  Weight outline;  // the weight, with outlines for tensors and no bias
  MatrixFormat matrix;

  SideTable<float> input_scales;      // [columns]
  SideTable<int16_t> pairs;           // [rounds, columns]
  SideTable<float> cos_sin;           // [rounds, columns / 2, 2]
  SideTable<int32_t> source_of_slot;  // [slots]; -1 for padding
  SideTable<float> unit_factors;      // [units], for ScaleKind::kSquared
  SideTable<float> channel_factors;   // [channels]
  SideTable<float> output_scales;     // [channels]

  // Only raise() reads these.
  SideTable<int32_t> group_of_unit;  // [units]; -1 for padding
  SideTable<std::byte> originals;    // the weight's tensors that the matrix does not hold

  int64_t matrix_offset = 0;  // the side tables' size: a multiple of 256

  int64_t in_features() const { return outline.in_features; }
  int64_t out_features() const { return outline.out_features; }
  int64_t columns() const { return outline.codes.columns(); }

  // Whether a transform mixes or scales the inputs or outputs.
  bool has_transforms() const {
    return input_scales || outline.before.hadamard || outline.before.rotations ||
           outline.after.hadamard || output_scales;
  }

  // Equal for equal blueprints, and only for them.
  std::string key() const;
};

struct Lowered {
  Blueprint blueprint;
  Tensor side_tables;  // uint8 [matrix_offset]
  Matrix matrix;
};

// `weight` must be valid. Each segment is padded to `slot_multiple`: 32, 64 or 128. The matrix
// is ragged if the weight is thinned or would need much padding, and its units are then multiples
// of `ragged_grain` slots. A grain of 0 forbids that.
Lowered lower(const Weight& weight, int slot_multiple, const Threads& threads,
              int ragged_grain = 0);

// What lower() would describe, without reading the codes.
Blueprint blueprint_of(const Weight& weight, int slot_multiple, int ragged_grain = 0);

// The weight that was lowered, less its bias and the entries of groups that have no column.
Weight raise(const Blueprint& blueprint, const std::byte* side_tables, const Matrix& matrix,
             const Threads& threads);

}  // namespace bitkiln
