#include "quantize/column_solver.hpp"

#include <array>

#include "base/vectorized.hpp"

namespace bitkiln {
namespace {

// A row is one long chain of divisions, so several are solved side by side, in vector lanes.
constexpr int kRowsAtOnce = 16;

void solve_rows(const ColumnBlock& block, int first_row, int rows) {
  using Column = std::array<float, kRowsAtOnce>;
  std::array<Column, kMostBlockColumns> values{};
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < block.columns; ++column) {
      values[column][row] = block.work.at(first_row + row, column);
    }
  }
  for (int pivot = 0; pivot < block.columns; ++pivot) {
    Column errors{};
    for (int row = 0; row < rows; ++row) {
      const BlockEntry entry(block, first_row + row, pivot);
      errors[row] = entry.error(values[pivot][row]);
      entry.finish(block, first_row + row, pivot, values[pivot][row]);
    }
    for (int column = pivot + 1; column < block.columns; ++column) {
      const float share = block.factor.at(pivot, column);
      Column& later = values[column];
#pragma GCC unroll 1
      for (int row = 0; row < kRowsAtOnce; ++row) later[row] -= errors[row] * share;
    }
  }
}

}  // namespace

void solve_columns(const ColumnBlock& block, const Threads& threads) {
  threads.for_ranges(block.rows, kRowsAtOnce, [&](int64_t begin, int64_t end) {
    run_vectorized(
        [&] { solve_rows(block, static_cast<int>(begin), static_cast<int>(end - begin)); });
  });
}

}  // namespace bitkiln
