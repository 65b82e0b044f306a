#pragma once

#include <cstdint>

#include "cpu/linear/plan.hpp"

// The list of one row's FineQuads, in the workspace.
namespace bitkiln::cpu {

int64_t fine_quad_bytes(int64_t spans);

// For a batch of one row, once its limbs are encoded.
void list_fine_quads(const Batch& batch);

// RowProduct::fine_quads from this span on. Null if the row has too many for a list to pay.
const FineQuad* fine_quads_from(const Batch& batch, int64_t span);

}  // namespace bitkiln::cpu
