#pragma once

#include "backend/column_block.hpp"
#include "base/threads.hpp"

namespace bitkiln {

// For a block in host memory.
void solve_columns(const ColumnBlock& block, const Threads& threads);

}  // namespace bitkiln
