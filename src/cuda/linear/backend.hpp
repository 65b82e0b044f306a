#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "cuda/runtime/device.hpp"

namespace bitkiln::cuda {

// What to pass to lower().
constexpr int kSlotMultiple = 128;
constexpr int kRaggedGrain = 2;

// Needs no GPU until it multiplies, prepares or explains.
std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options);

// The same for a matrix that is laid out in another way than the blueprint implies.
class PackedMatrix;
std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const PackedMatrix& matrix);

// The layout of a backend that make_backend() made.
const PackedMatrix& matrix_of(const Backend& backend);
const Blueprint& blueprint_in(const Backend& backend);

// Whether a backend's kernels start before the previous ones end.
bool kernels_overlap_on(int index);

// A GPU, and how kernels run on it.
struct Target {
  static constexpr int kAbsent = -1;

  Device device;        // that kernels are chosen for; a test may name a lesser one than `index` is
  int index = kAbsent;  // kernels for an absent GPU can be listed, but not launched
  bool portable = false;
  bool overlaps = false;
};

Target target_for(int index);

// `backend` is one that make_backend() made.
class LaunchSequence;
const LaunchSequence& launch_sequence_of(const Backend& backend, DType dtype, const Target& target);

struct WarmCounts {
  int compiled = 0;
  int cached = 0;
};

// Fills the cache with the kernels listed for the usual GPUs of `arch` ("sm_90a"). Needs no GPU.
struct KernelSource;
using ListKernels = std::function<std::vector<KernelSource>(const Target&)>;
WarmCounts warm(const std::string& arch, const ListKernels& list_kernels);

// The same for all that prepare(), or else prepare_routed(), would load.
WarmCounts warm(const Blueprint& blueprint, const LayerOptions& options, DType dtype,
                const std::string& arch, bool routed);

}  // namespace bitkiln::cuda
