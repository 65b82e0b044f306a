#include "trial_layer.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "cuda/linear/backend.hpp"
#include "cuda/linear/rounding.hpp"
#include "cuda/linear/row_steps.hpp"
#include "cuda/linear/schedule/cost_model.hpp"
#include "weight/reference.hpp"

namespace bitkiln::tune {
namespace {

constexpr int64_t kDistinctRows = 5;
// Many times L2, or a cache policy that keeps a few MB of each copy would pass for a gain.
constexpr int64_t kRotatedBytes = 1'000'000'000;
constexpr int64_t kMostCopies = 200;
constexpr double kGraphMicroseconds = 300;

}  // namespace

TrialLayer::TrialLayer(const Weight& weight, const Use& use)
    : TrialLayer(weight, lower(weight, cuda::kSlotMultiple, own_threads()), use) {}

TrialLayer::TrialLayer(const Weight& weight, Lowered lowered, const Use& use)
    : blueprint_(std::move(lowered.blueprint)),
      matrix_(blueprint_.matrix),
      problem_(cuda::problem_of(blueprint_, matrix_, cuda::real_of(use.dtype), cuda::device(0),
                                use.portable)),
      dtype_(use.dtype) {
  Tensor packed = Tensor::zeros(DType::kU8, {blueprint_.matrix_offset + matrix_.bytes()});
  std::copy_n(lowered.side_tables.data(), blueprint_.matrix_offset, packed.mutable_data());
  matrix_.pack(lowered.matrix, packed.mutable_data() + blueprint_.matrix_offset, own_threads());
  copies_.resize(std::clamp<int64_t>(ceil_div(kRotatedBytes, packed.bytes()), 2, kMostCopies));
  const cuda::DriverFunction<void*, const void*, size_t> duplicate("cuMemcpyDtoD_v2");
  for (cuda::DeviceMemory& copy : copies_) copy = cuda::allocate(0, packed.bytes());
  cuda::copy_to_device(0, copies_[0].get(), packed.data(), packed.bytes());
  for (size_t i = 1; i < copies_.size(); ++i)
    duplicate(copies_[i].get(), copies_[0].get(), packed.bytes());

  const Tensor distinct = testing::random_normal(dtype_, {kDistinctRows, weight.in_features});
  expected_ = reference_multiply(weight, distinct, own_threads());
  Tensor x = Tensor::zeros(dtype_, {round_up(use.most_rows, kDistinctRows), weight.in_features});
  for (int64_t at = 0; at < x.bytes(); at += distinct.bytes()) {
    std::copy_n(distinct.data(), distinct.bytes(), x.mutable_data() + at);
  }
  x_ = cuda::allocate(0, x.bytes());
  cuda::copy_to_device(0, x_.get(), x.data(), x.bytes());
  y_ = cuda::allocate(0, use.most_rows * weight.out_features * 2);
  problem_.rounds_activations = use.rounds_activations;
  rounded_ = cuda::allocate(0, cuda::rounding_bytes(problem_, use.most_rows));
}

const cuda::Kernel& TrialLayer::kernel(const cuda::Schedule& schedule) const {
  return cuda::Kernel::of(cuda::multiply_source(problem_.format, schedule.shape), 0);
}

Timing TrialLayer::time(const Stopwatch& stopwatch, const cuda::Schedule& schedule,
                        int rows) const {
  const int64_t channels = blueprint_.out_features();
  const auto checked_rows = {0, rows / 2, rows - 1};
  Tensor row = Tensor::zeros(dtype_, {channels});
  for (const int index : checked_rows) {
    cuda::copy_to_device(0, y_.get() + index * row.bytes(), row.data(), row.bytes());
  }

  const cuda::Kernel& multiply = kernel(schedule);
  const cuda::Kernel& rounding = cuda::Kernel::of(cuda::rounding_source(problem_.format), 0);
  const double estimate = cuda::estimated_microseconds(problem_, schedule, rows);
  // Calls this long are bound by arithmetic, and would reach the power limit if run back to back.
  const bool heavy = estimate > kGraphMicroseconds / 2 && rows > 64;
  const auto copies = static_cast<int>(copies_.size());
  const int enough = 1 + static_cast<int>(kGraphMicroseconds / estimate);
  const int calls = heavy ? 2 : rows > 64 ? std::max(enough, copies / 4) : std::max(enough, copies);
  const auto run = [&](bool overlap) {
    std::this_thread::sleep_for(
        std::chrono::microseconds(rows > 64 ? static_cast<int>(8 * calls * estimate) : 0));
    return stopwatch.microseconds_per_call(calls, [&](int call, void* stream) {
      cuda::MultiplyArguments arguments =
          cuda::weight_arguments(blueprint_, matrix_, copies_[call % copies].get());
      arguments.x = reinterpret_cast<const char*>(x_.get());
      arguments.y = reinterpret_cast<char*>(y_.get());
      arguments.rows = rows;
      arguments.x_lines = static_cast<int>(2 * blueprint_.in_features() / cuda::kLineBytes);
      arguments.channels = static_cast<int>(channels);
      arguments.x_pitch = 2 * blueprint_.in_features();
      arguments.y_pitch = row.bytes();
      if (schedule.shape.byte_operands) {
        cuda::launch_rounding(rounding, problem_, arguments, rounded_.get(),
                              {stream, overlap, overlap});
      }
      cuda::launch_multiply(multiply, problem_, schedule, arguments, {stream, overlap, overlap});
    });
  };
  Timing timing{run(false)};
  timing.overlapped = rows > 256 || problem_.portable ? timing.alone : run(true);

  for (const int index : checked_rows) {
    cuda::copy_to_host(0, row.mutable_data(), y_.get() + index * row.bytes(), row.bytes());
    const double* expected = expected_.data<double>() + index % kDistinctRows * channels;
    timing.error =
        std::max(timing.error,
                 testing::relative_error(row, Tensor::view(DType::kF64, {channels}, expected)));
  }
  return timing;
}

}  // namespace bitkiln::tune
