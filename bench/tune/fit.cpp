#include "fit.hpp"

#include <array>
#include <cmath>
#include <cstdio>

#include "base/text.hpp"

namespace bitkiln::tune {
namespace {

using cuda::Costs;

struct Constant {
  const char* name;
  double Costs::*member;
};

constexpr std::array kConstants{
    Constant{"launch", &Costs::launch},
    Constant{"cluster_launch", &Costs::cluster_launch},
    Constant{"next_tile", &Costs::next_tile},
    Constant{"next_thread_block", &Costs::next_thread_block},
    Constant{"dram_per_byte", &Costs::dram_per_byte},
    Constant{"first_stage_weights_per_kib", &Costs::first_stage_weights_per_kib},
    Constant{"first_stage_x_per_kib", &Costs::first_stage_x_per_kib},
    Constant{"turns_not_overlapped", &Costs::turns_not_overlapped},
    Constant{"wgmma_per_row", &Costs::wgmma_per_row},
    Constant{"wgmma_per_instruction", &Costs::wgmma_per_instruction},
    Constant{"mma_per_row_group", &Costs::mma_per_row_group},
    Constant{"mma_per_instruction", &Costs::mma_per_instruction},
    Constant{"power_per_row", &Costs::power_per_row},
    Constant{"wgmma_latency", &Costs::wgmma_latency},
    Constant{"wgmma_latency_per_batch", &Costs::wgmma_latency_per_batch},
    Constant{"wgmma_latency_per_instruction", &Costs::wgmma_latency_per_instruction},
    Constant{"wgmma_latency_per_scaled_row", &Costs::wgmma_latency_per_scaled_row},
    Constant{"mma_latency", &Costs::mma_latency},
    Constant{"mma_latency_per_instruction", &Costs::mma_latency_per_instruction},
    Constant{"hidden_instructions", &Costs::hidden_instructions},
    Constant{"mma_latency_per_row_group", &Costs::mma_latency_per_row_group},
    Constant{"shared_read_per_row_group", &Costs::shared_read_per_row_group},
    Constant{"bulk_copy_per_kib", &Costs::bulk_copy_per_kib},
    Constant{"async_copy_per_kib", &Costs::async_copy_per_kib},
    Constant{"multicast_saving_per_kib", &Costs::multicast_saving_per_kib},
    Constant{"issue_copy", &Costs::issue_copy},
    Constant{"issue_stage", &Costs::issue_stage},
    Constant{"write_per_kib", &Costs::write_per_kib},
    Constant{"staged_write_per_kib", &Costs::staged_write_per_kib},
    Constant{"slice_sum_per_kib", &Costs::slice_sum_per_kib},
    Constant{"cluster_sum_per_kib", &Costs::cluster_sum_per_kib},
};
static_assert(sizeof(Costs) == kConstants.size() * sizeof(double));

// A constant that no measurement depends on stays where it was, and the others barely feel this.
constexpr double kPullTowardsPresent = 1e-5;

double mean_squared_error(std::span<const Measurement> measurements, const Costs& costs) {
  double sum = 0;
  for (const Measurement& each : measurements) {
    const double estimate = estimated_microseconds(*each.problem, each.schedule, each.rows, costs);
    sum += std::pow(std::log(estimate / each.microseconds), 2);
  }
  return sum / static_cast<double>(measurements.size());
}

double loss_of(std::span<const Measurement> measurements, const Costs& costs) {
  const Costs present;
  double loss = mean_squared_error(measurements, costs);
  for (const auto& [name, member] : kConstants)
    loss += kPullTowardsPresent * std::pow(std::log(costs.*member / present.*member), 2);
  return loss;
}

// Coordinate descent by factors, which keeps every constant positive.
Costs fitted(std::span<const Measurement> measurements) {
  Costs best;
  double least = loss_of(measurements, best);
  for (const double factor : {1.3, 1.1, 1.03, 1.01}) {
    for (bool improved = true; improved;) {
      improved = false;
      for (const auto& [name, member] : kConstants) {
        for (const double change : {factor, 1 / factor}) {
          Costs trial = best;
          trial.*member *= change;
          const double loss = loss_of(measurements, trial);
          if (loss >= least) continue;
          best = trial;
          least = loss;
          improved = true;
        }
      }
    }
  }
  return best;
}

}  // namespace

void print_fitted_costs(std::span<const Measurement> measurements) {
  const Costs costs = fitted(measurements);
  std::puts(text("// {} times; the RMS error was {:.1f}%, and is {:.1f}% with these:",
                 measurements.size(), 100 * std::sqrt(mean_squared_error(measurements, {})),
                 100 * std::sqrt(mean_squared_error(measurements, costs)))
                .c_str());
  for (const auto& [name, member] : kConstants)
    std::puts(text("double {} = {:.3g};", name, costs.*member).c_str());
}

}  // namespace bitkiln::tune
