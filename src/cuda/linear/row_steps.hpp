#pragma once

#include <optional>

#include "backend/backend.hpp"
#include "cuda/transforms/transforms.hpp"

// The steps of a Blueprint before and after the multiplication, each side as one small kernel.
namespace bitkiln::cuda {

// Steps 1 to 4, from a call's x to contiguous [rows, slots].
class InputSteps {
 public:
  InputSteps(const Blueprint& blueprint, const Problem& problem);

  // Whether the multiplication can read this x as it is.
  bool can_skip(const Call& call) const;
  // If not, the entries of x only move.
  bool changes_values() const { return transform_ || rotation_; }
  KernelSource source() const;
  void launch(const Kernel& kernel, const Call& call, void* staged, const RowRouting& routing,
              const LaunchOrder& order) const;

 private:
  void launch_gather(const Kernel& kernel, const Call& call, void* staged,
                     const RowRouting& routing, const LaunchOrder& order) const;

  const Blueprint& blueprint_;
  int multiprocessors_;
  int slots_;
  int64_t most_exact_rows_;
  bool reads_in_place_;
  // At most one; neither if the numbers only move.
  std::optional<RowTransform> transform_;
  std::optional<RowRotation> rotation_;
};

// Steps 6 and 7, from [rows, staged_stride()] to a call's y.
class OutputSteps {
 public:
  OutputSteps(const Blueprint& blueprint, const Problem& problem);

  // Whether the multiplication can write this y itself.
  bool can_skip(const Call& call) const;
  // If not, the multiplication takes out_features channels and adds the bias, and this only copies.
  bool transforms() const { return transforms_; }
  int64_t staged_stride() const { return round_up(blueprint_.matrix.channels, kStripChannels); }
  KernelSource source() const { return transform_source(transform_); }
  void launch(const Kernel& kernel, const Call& call, const void* staged, const RowRouting& routing,
              const LaunchOrder& order) const;

 private:
  const Blueprint& blueprint_;
  bool transforms_;
  RowTransform transform_;
};

}  // namespace bitkiln::cuda
