#include "cuda/backend.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "core/error.hpp"
#include "cuda/planner.hpp"
#include "cuda/row_steps.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int kOldestCapability = 80;
constexpr int64_t kWorkspaceAlignment = 256;

// Both are read at each call, so that one process can compare.
bool kernels_may_overlap() { return environment("BITKILN_PDL") != "0"; }

bool portable_is_forced() {
  const std::string setting = environment("BITKILN_CUDA_PORTABLE");
  return !setting.empty() && setting != "0";
}

Real activation_type(DType dtype) {
  if (dtype != DType::kF16 && dtype != DType::kBF16) {
    fail("on a GPU, x must be float16 or bfloat16, not {}", name_of(dtype));
  }
  return real_of(dtype);
}

// Everything that runs for one layer, type and model of GPU.
struct Program {
  Planner planner;
  InputSteps input;
  OutputSteps output;

  Program(const Blueprint& blueprint, const Problem& problem)
      : planner(problem), input(blueprint, problem), output(blueprint, problem) {}

  // One for each of the planner's shapes, then the input's and the output's.
  std::vector<KernelSource> sources() const {
    std::vector<KernelSource> all;
    for (const KernelShape& shape : planner.shapes()) {
      all.push_back(multiply_source(planner.problem().format, shape));
    }
    all.push_back(input.source());
    all.push_back(output.source());
    return all;
  }
};

struct LoadedProgram : Program {
  using Program::Program;
  std::vector<const Kernel*> kernels;  // in the order of sources()

  const Kernel& input_kernel() const { return *kernels[kernels.size() - 2]; }
  const Kernel& output_kernel() const { return *kernels.back(); }
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Blueprint& blueprint, const LayerOptions& options)
      : blueprint_(blueprint), options_(options), matrix_(blueprint.matrix) {
    if (options.activations != Activations::kExact) {
      fail("on a GPU, activations must be \"exact\", not \"{}\"",
           options.activations == Activations::kInt8 ? "int8" : "fp8");
    }
  }

  int64_t matrix_bytes() const override { return matrix_.bytes(); }

  void pack(const Matrix& matrix, std::byte* bytes, const Threads& threads) const override {
    matrix_.pack(matrix, bytes, threads);
  }

  Matrix unpack(const std::byte* bytes, const Threads& threads) const override {
    return matrix_.unpack(bytes, threads);
  }

  int64_t workspace_bytes(const Call& call) const override {
    const LoadedProgram& program = program_for(call.dtype, call.device);
    const Call run = first_run(call);
    return staged_input_bytes(program, run) + staged_output_bytes(program, run);
  }

  void multiply(const Call& call) const override {
    const LoadedProgram& program = program_for(call.dtype, call.device);
    const OnDevice on_device(call.device);
    // Each run starts on a multiple of 16 bytes from the first, so none needs more staging.
    for (int64_t row = 0; row < call.rows; row += kMaxLaunchRows) {
      Call run = call;
      run.rows = std::min<int64_t>(kMaxLaunchRows, call.rows - row);
      run.x = static_cast<const char*>(call.x) + row * call.x_stride * 2;
      run.y = static_cast<char*>(call.y) + row * blueprint_.out_features() * 2;
      multiply_run(program, run);
    }
  }

  void prepare(DType dtype, int device) const override {
    Kernel::load_all(program_for(dtype, device).kernels);
  }

  std::string explain(int64_t rows, DType dtype, int device) const override {
    const LoadedProgram& program = program_for(dtype, device);
    const Call run =
        first_run({.dtype = dtype, .rows = rows, .x_stride = blueprint_.in_features()});
    const Plan plan = program.planner.choose(static_cast<int>(run.rows)).plan;
    const Tiling tiling = plan.tiling(matrix_.strips(), static_cast<int>(run.rows));
    std::string steps = text("{} {}, {} x {} tiles; {}", program.planner.problem().device.arch(),
                             describe(plan.shape), tiling.row_tiles, tiling.channel_tiles,
                             blueprint_.matrix.describe());
    if (!program.input.can_skip(run)) steps += "; before it: " + program.input.source().label;
    if (!program.output.can_skip(run)) steps += "; after it: " + program.output.source().label;
    return steps;
  }

  Problem problem_on(const Device& device, DType dtype) const {
    if (device.capability < kOldestCapability) {
      fail("{} is {}; the kernels need sm_{} or later", device.name, device.arch(),
           kOldestCapability);
    }
    Problem problem =
        problem_of(blueprint_, matrix_, activation_type(dtype), device, portable_is_forced());
    problem.batch_invariant = options_.batch_invariant;
    return problem;
  }

 private:
  static Call first_run(Call call) {
    call.rows = std::clamp<int64_t>(call.rows, 1, kMaxLaunchRows);
    return call;
  }

  const LoadedProgram& program_for(DType dtype, int index) const {
    const Device& gpu = device(index);
    const int variant =
        2 * static_cast<int>(activation_type(dtype)) + (portable_is_forced() ? 1 : 0);
    auto& known = programs_[index][variant];
    if (const LoadedProgram* program = known.load(std::memory_order_acquire)) return *program;
    const std::scoped_lock lock(planning_);
    if (known.load() == nullptr) {
      auto program = std::make_unique<LoadedProgram>(blueprint_, problem_on(gpu, dtype));
      for (KernelSource& source : program->sources()) {
        program->kernels.push_back(&Kernel::of(std::move(source), index));
      }
      known.store(owned_programs_.emplace_back(std::move(program)).get());
    }
    return *known.load();
  }

  static int64_t staged_input_bytes(const Program& program, const Call& run) {
    const int64_t slots = int64_t{program.planner.problem().blocks} * kBlockSlots;
    return program.input.can_skip(run) ? 0 : round_up(run.rows * slots * 2, kWorkspaceAlignment);
  }

  static int64_t staged_output_bytes(const Program& program, const Call& run) {
    return program.output.can_skip(run) ? 0 : run.rows * program.output.staged_stride() * 2;
  }

  void multiply_run(const LoadedProgram& program, const Call& run) const {
    const Problem& problem = program.planner.problem();
    const bool overlap = !problem.portable && kernels_may_overlap();
    // Only the first kernel can meet one that writes the weights; the others follow ours.
    Turn turn{run.stream, overlap && run.weights_settled, overlap};

    MultiplyArguments arguments = weight_arguments(blueprint_, matrix_, run.packed);
    arguments.rows = static_cast<int>(run.rows);
    if (program.input.can_skip(run)) {
      arguments.x = static_cast<const char*>(run.x);
      arguments.columns = static_cast<int>(blueprint_.in_features());
      arguments.x_pitch = 2 * (run.rows == 1 ? arguments.columns : run.x_stride);
    } else {
      program.input.launch(program.input_kernel(), run, run.workspace, turn);
      turn.overlaps_previous = overlap;
      arguments.x = reinterpret_cast<const char*>(run.workspace);
      arguments.columns = problem.blocks * kBlockSlots;
      arguments.x_pitch = 2 * i64{arguments.columns};
    }

    const bool direct = program.output.can_skip(run);
    const bool transformed = program.output.transforms();
    void* y = direct ? run.y : run.workspace + staged_input_bytes(program, run);
    arguments.y = static_cast<char*>(y);
    arguments.y_pitch = 2 * (direct ? blueprint_.out_features() : program.output.staged_stride());
    arguments.channels =
        static_cast<int>(transformed ? blueprint_.matrix.channels : blueprint_.out_features());
    arguments.bias = transformed ? nullptr : run.bias;
    arguments.bias_type = real_of(run.bias_dtype);
    const Planner::Choice choice = program.planner.choose(arguments.rows);
    launch_multiply(*program.kernels[choice.shape], problem, choice.plan, arguments, turn);
    turn.overlaps_previous = overlap;
    if (!direct) program.output.launch(program.output_kernel(), run, y, turn);
  }

  Blueprint blueprint_;
  LayerOptions options_;
  PackedMatrix matrix_;
  mutable std::mutex planning_;
  mutable std::vector<std::unique_ptr<LoadedProgram>> owned_programs_;
  mutable std::array<std::array<std::atomic<const LoadedProgram*>, 4>, kMaxDevices> programs_{};
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Blueprint& blueprint, const LayerOptions& options) {
  return std::make_unique<CudaBackend>(blueprint, options);
}

WarmCounts warm(const Blueprint& blueprint, const LayerOptions& options, DType dtype,
                const std::string& arch) {
  std::vector<Device> models = usual_devices(arch);
  const Device target = models.front();
  for (int i = 0; i < device_count(); ++i) {
    if (device(i).arch() == target.arch()) models.push_back(device(i));
  }
  const CudaBackend backend(blueprint, options);
  std::vector<KernelSource> sources;
  for (const Device& model : models) {
    for (KernelSource& source : Program(blueprint, backend.problem_on(model, dtype)).sources()) {
      if (std::ranges::count(sources, source.text, &KernelSource::text) == 0) {
        sources.push_back(std::move(source));
      }
    }
  }
  std::atomic<int> cached = 0;
  own_threads().for_each(std::ssize(sources), [&](int64_t i) {
    cached += compile(sources[i], target, 0).from_cache ? 1 : 0;
  });
  return {static_cast<int>(sources.size()) - cached, cached};
}

}  // namespace bitkiln::cuda
