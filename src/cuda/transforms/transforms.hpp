#pragma once

#include "cuda/linear/multiply.hpp"
#include "cuda/transforms/transform_source.hpp"

// Shapes and launches the kernels that transform rows, for layers and standalone operators alike.
namespace bitkiln::cuda {

Real real_of(DType dtype);

inline bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// These fill in the sizes that follow the steps, and throw if shared memory is too small. Steps
// that gather or round see `row_entries` entries at once. `by_matrix` stays only where it can help.
RowTransform shaped(RowTransform steps, int64_t row_entries, const Device& device);
RowRotation shaped(RowRotation rotation, bool backward, const Device& device);

// Sets the flags that say whether runs are whole.
void note_alignment(TransformArguments& arguments);

// Thread blocks down each strip, of which each takes its tiles in turn.
int rotation_parts(const RowRotation& rotation, int64_t rows, int columns, int tile_rows,
                   int multiprocessors);

// The caller has set the arguments' arrays and sizes. The first takes up to 65535 rows.
void launch_transform(const Kernel& kernel, const RowTransform& steps, TransformArguments arguments,
                      const RowRouting& routing, const LaunchOrder& order);
void launch_rotation(const Kernel& kernel, const RowRotation& rotation,
                     TransformArguments arguments, int multiprocessors, const RowRouting& routing,
                     const LaunchOrder& order);

}  // namespace bitkiln::cuda
