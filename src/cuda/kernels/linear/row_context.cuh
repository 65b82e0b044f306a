#pragma once

#include "cuda/kernels/linear/row_config.hpp"
#include "cuda/kernels/ptx/ptx.cuh"

// How the kernels before and after a multiplication follow the routes of experts.
namespace bitkiln::cuda {

// Where one row comes from, and whose tables it uses.
struct RowOrigin {
  int route;
  int expert;
  int x_row;
  i64 table_offset;

  template <class T>
  BITKILN_INLINE const T* table(const T* of_first_expert) const {
    if (of_first_expert == nullptr) return nullptr;
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(of_first_expert) +
                                      table_offset);
  }
};

BITKILN_INLINE RowOrigin origin_of(const RowRouting& routing, int row) {
  if (routing.sorted == nullptr) return {row, 0, row, 0};
  const SortedRoute sorted = routing.sorted[row];
  return {sorted.route, sorted.expert,
          (routing.first_route + sorted.route) / routing.routes_per_row,
          sorted.expert * routing.expert_stride};
}

}  // namespace bitkiln::cuda
