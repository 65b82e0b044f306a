#include "cuda/linear/backend.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "base/environment.hpp"
#include "base/error.hpp"
#include "cuda/linear/expansion.hpp"
#include "cuda/linear/gated.hpp"
#include "cuda/linear/launch_sequence.hpp"
#include "cuda/linear/rounding.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int kOldestWithFp8 = 89;

// Read at each call, so that one process can compare.
bool portable_is_forced() { return flag_variable("BITKILN_CUDA_PORTABLE"); }

Real activation_type(DType dtype) {
  if (dtype != DType::kF16 && dtype != DType::kBF16) {
    fail("on a GPU, x must be float16 or bfloat16, not {}", name_of(dtype));
  }
  return real_of(dtype);
}

PackedMatrix packed_matrix(const Blueprint& blueprint, const LayerOptions& options) {
  const MatrixFormat& format = blueprint.matrix;
  const OutputTransform& after = blueprint.outline.after;
  return PackedMatrix(format, options.gate_and_up && !after.hadamard && !after.scales &&
                                  !is_trellis(format.element) &&
                                  format.channels == blueprint.out_features() &&
                                  format.channels % kStripChannels == 0);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Blueprint& blueprint, const LayerOptions& options)
      : CudaBackend(blueprint, packed_matrix(blueprint, options), options) {}

  CudaBackend(const Blueprint& blueprint, PackedMatrix matrix, const LayerOptions& options)
      : blueprint_(blueprint), options_(options), matrix_(std::move(matrix)) {
    check_pairing(blueprint.matrix, options.activations);
    if (blueprint.matrix.has_offsets && options.activations != Activations::kExact) {
      fail("on a GPU, activations=\"int8\" needs weights without offsets; these are {}",
           blueprint.matrix.describe());
    }
  }

  const Blueprint& blueprint() const { return blueprint_; }
  const PackedMatrix& matrix() const { return matrix_; }

  int64_t matrix_bytes() const override { return matrix_.bytes(); }

  void pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const override {
    matrix_.pack(matrix, bytes, threads);
  }

  Matrix unpack(const std::byte* bytes, const Threads& threads) const override {
    return matrix_.unpack(bytes, threads);
  }

  int64_t workspace_bytes(const Call& call) const override {
    // Every engine needs the same workspace, so this need not read BITKILN_CUDA_PORTABLE.
    return sequence_for(call.dtype, call.context.device, false).workspace_bytes(call);
  }

  void multiply(const Call& call) const override {
    const LaunchSequence& sequence = sequence_for(call.dtype, call.context.device);
    const OnDevice on_device(call.context.device);
    const bool overlaps = kernels_may_overlap();
    sequence.multiply(call, {call.context.stream, call.weights_settled && overlaps, overlaps});
  }

  void prepare(DType dtype, int device) const override {
    sequence_for(dtype, device).load_kernels(false);
  }

  void prepare_routed(DType dtype, int device) const override {
    sequence_for(dtype, device).load_kernels(true);
  }

  std::string explain(int64_t rows, DType dtype, int device) const override {
    return sequence_for(dtype, device)
        .explain({.dtype = dtype, .rows = rows, .x_stride = blueprint_.in_features()});
  }

  std::unique_ptr<LaunchSequence> sequence_on(const Device& device, DType dtype,
                                              bool portable) const {
    check_supported(device);
    if (options_.activations == Activations::kFp8 && device.capability < kOldestWithFp8) {
      fail("{} is {}; activations=\"fp8\" needs sm_{} or later", device.name, device.arch(),
           kOldestWithFp8);
    }
    Problem problem = problem_of(blueprint_, matrix_, activation_type(dtype), device, portable);
    problem.batch_invariant = options_.batch_invariant;
    problem.rounds_activations =
        options_.activations == Activations::kInt8 ||
        (options_.activations == Activations::kFp8 && device.has_fast_fp8());
    return std::make_unique<LaunchSequence>(blueprint_, matrix_, problem);
  }

  const LaunchSequence& sequence_for(DType dtype, const Target& target) const {
    if (target.index != Target::kAbsent && target.device == device(target.index))
      return sequence_for(dtype, target.index, target.portable);
    const std::scoped_lock lock(scheduling_);
    const Device& gpu = target.device;
    std::unique_ptr<LaunchSequence>& sequence =
        other_models_[{target.index, gpu.capability, gpu.multiprocessors, dtype, target.portable}];
    if (sequence == nullptr) {
      sequence = sequence_on(gpu, dtype, target.portable);
      sequence->bind(target.index);
    }
    return *sequence;
  }

 private:
  const LaunchSequence& sequence_for(DType dtype, int index,
                                     bool portable = portable_is_forced()) const {
    const Device& gpu = device(index);
    const int variant = 2 * static_cast<int>(activation_type(dtype)) + (portable ? 1 : 0);
    auto& known = sequences_[index][variant];
    if (const LaunchSequence* sequence = known.load(std::memory_order_acquire)) return *sequence;
    const std::scoped_lock lock(scheduling_);
    if (known.load() == nullptr) {
      auto sequence = sequence_on(gpu, dtype, portable);
      sequence->bind(index);
      known.store(owned_sequences_.emplace_back(std::move(sequence)).get());
    }
    return *known.load();
  }

  Blueprint blueprint_;
  LayerOptions options_;
  PackedMatrix matrix_;
  mutable std::mutex scheduling_;
  mutable std::vector<std::unique_ptr<LaunchSequence>> owned_sequences_;
  mutable std::map<std::tuple<int, int, int, DType, bool>, std::unique_ptr<LaunchSequence>>
      other_models_;
  mutable std::array<std::array<std::atomic<const LaunchSequence*>, 4>, kMaxDevices> sequences_{};
};

}  // namespace

const PackedMatrix& matrix_of(const Backend& backend) {
  return static_cast<const CudaBackend&>(backend).matrix();
}

const Blueprint& blueprint_in(const Backend& backend) {
  return static_cast<const CudaBackend&>(backend).blueprint();
}

bool kernels_overlap_on(int index) {
  return kernels_may_overlap() && !portable_is_forced() && device(index).has_tma();
}

Target target_for(int index) {
  return {device(index), index, portable_is_forced(), kernels_overlap_on(index)};
}

const LaunchSequence& launch_sequence_of(const Backend& backend, DType dtype,
                                         const Target& target) {
  return static_cast<const CudaBackend&>(backend).sequence_for(dtype, target);
}

std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const PackedMatrix& matrix) {
  return std::make_unique<CudaBackend>(blueprint, matrix, LayerOptions{});
}

std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options) {
  return std::make_unique<CudaBackend>(blueprint, options);
}

WarmCounts warm(const std::string& arch, const ListKernels& list_kernels) {
  std::vector<Device> models = usual_devices(arch);
  const Device first = models.front();
  for (int i = 0; i < device_count(); ++i) {
    if (device(i).arch() == first.arch()) models.push_back(device(i));
  }
  std::vector<KernelSource> sources;
  for (const Device& model : models) {
    for (KernelSource& source : list_kernels({model, Target::kAbsent, portable_is_forced()})) {
      if (std::ranges::count(sources, source.text, &KernelSource::text) == 0) {
        sources.push_back(std::move(source));
      }
    }
  }
  std::atomic<int> cached = 0;
  own_threads().for_each(std::ssize(sources), [&](int64_t i) {
    cached += compile(sources[i], first, 0).from_cache ? 1 : 0;
  });
  return {static_cast<int>(sources.size()) - cached, cached};
}

WarmCounts warm(const Blueprint& blueprint, const LayerOptions& options, DType dtype,
                const std::string& arch, bool routed) {
  const CudaBackend backend(blueprint, options);
  return warm(arch, [&](const Target& target) {
    std::vector<KernelSource> sources =
        backend.sequence_on(target.device, dtype, target.portable)->sources(routed);
    const PackedMatrix matrix = packed_matrix(blueprint, options);
    // What vLLM's plugin adds for the usual activation.
    if (can_gate(backend, dtype, {}, target)) {
      std::ranges::move(gated_sources(backend, dtype, {}, routed, target), back_inserter(sources));
      if (const int64_t width = blueprint.in_features();
          width % kNormPiece == 0 && width <= kWidestNorm)
        sources.push_back(norm_source(activation_type(dtype), static_cast<int>(width)));
    }
    // A backward pass expands the weight to x's type, and dequantize() by default to float32.
    for (const RecordFormat& record : matrix.records()) {
      for (const Real type : {activation_type(dtype), Real::kF32})
        sources.push_back(expansion_source(record, type));
    }
    return sources;
  });
}

}  // namespace bitkiln::cuda
