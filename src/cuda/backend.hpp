#pragma once

#include <memory>
#include <string>

#include "core/backend.hpp"

namespace bitkiln::cuda {

// What to pass to lower().
constexpr int kSlotMultiple = 128;
constexpr int kRaggedGrain = 2;

// Needs no GPU until it multiplies, prepares or explains.
std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options);

// The same for a matrix that is laid out in another way than the blueprint implies.
class PackedMatrix;
std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const PackedMatrix& matrix);

// Whether a backend's kernels start before the previous ones end.
bool kernels_overlap_on(int index);

struct WarmCounts {
  int compiled = 0;
  int cached = 0;
};

// Fills the cache with all that prepare(), or else prepare_routed(), would load on the usual GPUs
// of `arch` ("sm_90a"). Needs no GPU.
WarmCounts warm(const Blueprint& blueprint, const LayerOptions& options, DType dtype,
                const std::string& arch, bool routed);

}  // namespace bitkiln::cuda
