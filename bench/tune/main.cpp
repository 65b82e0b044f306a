// Times the schedule table's candidates, and variations of the fastest, and prints them as CSV: the
// data behind the cost model. Settings are words such as shapes=4096x4096,4096x6144 and rows=1,16.
// With saved=PREFIX, a shape's weight is the state dict's bytes in the file PREFIX4096x4096.
// With fit=1 it then prints the model's constants, fitted to the candidates' times.

#include <algorithm>
#include <cstdio>
#include <deque>
#include <fstream>
#include <map>
#include <sstream>

#include "base/error.hpp"
#include "cuda/linear/schedule/candidates.hpp"
#include "cuda/linear/schedule/cost_model.hpp"
#include "fit.hpp"
#include "trial_layer.hpp"
#include "weight/archive.hpp"

namespace bitkiln::tune {
namespace {

using cuda::Engine;
using cuda::KernelShape;
using cuda::Multicast;
using cuda::Problem;
using cuda::Scaling;
using cuda::Schedule;

class Settings {
 public:
  Settings(int count, char** words) {
    for (int i = 1; i < count; ++i) {
      const std::string word = words[i];
      const size_t equals = word.find('=');
      if (!values_.contains(word.substr(0, equals))) fail("unknown setting '{}'", word);
      values_[word.substr(0, equals)] = word.substr(equals + 1);
    }
  }

  std::vector<int> numbers(const std::string& name) const {
    std::string list = values_.at(name);
    std::ranges::replace_if(
        list, [](char c) { return c == ',' || c == 'x'; }, ' ');
    std::istringstream stream(list);
    std::vector<int> all;
    for (int value = 0; stream >> value;) all.push_back(value);
    return all;
  }
  const std::string& words(const std::string& name) const { return values_.at(name); }
  int number(const std::string& name) const { return numbers(name).at(0); }

 private:
  std::map<std::string, std::string> values_{{"shapes", "4096x4096"},
                                             {"rows", "1,16,128"},
                                             {"candidates", "20"},
                                             {"varied", "1"},
                                             {"bits", "4"},
                                             {"group", "128"},
                                             {"zeros", "0"},
                                             {"bf16", "0"},
                                             {"portable", "0"},
                                             {"rounds", "1"},
                                             {"fp8", "0"},
                                             {"bytes", "0"},
                                             {"exl2", "0"},
                                             {"exl3", "0"},
                                             {"qqq", "0"},
                                             {"fit", "0"},
                                             {"saved", ""}};
};

struct Trial {
  Schedule schedule;
  std::string change;  // from the schedule that it varies
  Timing timing;
};

struct Case {
  const TrialLayer* layer;
  int rows;
  std::vector<Trial> waiting;
  std::vector<Trial> timed;
};

// Schedules that differ from `base` in one thing that the schedule table sets by rule.
std::vector<Trial> variations_of(const Problem& problem, const Schedule& base, int rows) {
  std::vector<Trial> trials;
  const auto vary = [&](const std::string& change, auto edit) {
    Schedule schedule = base;
    edit(schedule, schedule.shape);
    const KernelShape& shape = schedule.shape;
    const int stride = shape.k_slices / shape.stage_blocks;
    const int least = std::max(2, shape.engine == Engine::kWarpgroups ? 2 * stride : stride);
    const bool legal = std::min(shape.weight_stages, shape.x_stages) >= least &&
                       schedule.window >= 0 && schedule.window <= shape.weight_stages &&
                       cuda::fits_shared_memory(problem, shape);
    if (legal) trials.push_back({schedule, change, {}});
  };
  const KernelShape& shape = base.shape;
  const int stride = shape.k_slices / shape.stage_blocks;
  vary("same", [](Schedule&, KernelShape&) {});
  for (const Multicast multicast : {Multicast::kNone, Multicast::kWeights, Multicast::kX}) {
    if (multicast == shape.multicast || !shape.persistent() ||
        shape.engine != Engine::kWarpgroups ||
        (multicast == Multicast::kX && shape.byte_operands) ||
        (multicast == Multicast::kWeights && rows <= shape.rows))
      continue;
    vary(text("multicast={}", static_cast<int>(multicast)),
         [&](Schedule&, KernelShape& s) { s.multicast = multicast; });
  }
  if (problem.format.segments[0].element == Element::kTable) {
    vary("table", [&](Schedule& p, KernelShape& s) {
      s.table_in_shared = !s.table_in_shared;
      cuda::fit_rings(problem, s);
      p.window = std::min(p.window, s.weight_stages);
    });
  }
  for (const int step : {-2, -1, 1, 2}) {
    vary(text("window{:+}", step), [&](Schedule& p, KernelShape&) { p.window += step; });
  }
  for (const int step : {-1, 2}) {
    vary(text("x_stages{:+}", step),
         [&](Schedule&, KernelShape& s) { s.x_stages += step * stride; });
    vary(text("weight_stages{:+}", step),
         [&](Schedule&, KernelShape& s) { s.weight_stages += step * stride; });
  }
  for (const Scaling scaling : {Scaling::kSums, Scaling::kWeights, Scaling::kFolded}) {
    if (scaling == shape.scaling || shape.byte_operands ||
        (scaling == Scaling::kFolded && !problem.format.segments[0].can_fold()) ||
        (scaling == Scaling::kSums && (shape.engine == Engine::kWarpgroups || shape.rows > 32)))
      continue;
    vary(text("scaling={}", static_cast<int>(scaling)),
         [&](Schedule&, KernelShape& s) { s.scaling = scaling; });
  }
  if (shape.engine == Engine::kWarpgroups) {
    vary("batch/2", [](Schedule&, KernelShape& s) { s.batch_steps /= 2; });
  }
  if (shape.on_hopper() && rows <= shape.rows) {
    const int block_bytes = problem.strips * problem.format.largest_record() / base.channel_tiles;
    for (const int kib : {0, 8, 16, 24, 32, 48, 64}) {
      vary(text("head={}K", kib), [&](Schedule& p, KernelShape&) {
        p.head_start = cuda::pieces(kib * 1024, block_bytes);
      });
    }
  }

  return trials;
}

void time_waiting(std::vector<Case>& cases, const Stopwatch& stopwatch, int round) {
  std::vector<const cuda::Kernel*> kernels;
  for (const Case& each : cases) {
    for (const Trial& trial : each.waiting) kernels.push_back(&each.layer->kernel(trial.schedule));
  }
  cuda::Kernel::load_all(kernels);
  for (Case& each : cases) {
    const Problem& problem = each.layer->problem();
    for (Trial& trial : each.waiting) {
      trial.timing = each.layer->time(stopwatch, trial.schedule, each.rows);
      const Schedule& schedule = trial.schedule;
      const KernelShape& s = schedule.shape;
      std::puts(
          text("{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{},{:.2f},{:.2f},{:."
               "2f},{:.1e}",
               problem.blocks, problem.strips, problem.format.largest_record(), each.rows, round,
               trial.change, static_cast<int>(s.engine), static_cast<int>(s.scaling), s.rows,
               s.warp_strips, s.slice_warps, s.k_slices, s.cluster, s.stage_blocks, s.weight_stages,
               s.x_stages, s.batch_steps, static_cast<int>(s.stages_outputs),
               schedule.channel_tiles, schedule.granule, schedule.window,
               cuda::estimated_microseconds(problem, schedule, each.rows), trial.timing.alone,
               trial.timing.overlapped, trial.timing.error)
              .c_str());
      each.timed.push_back(trial);
    }
    std::fflush(stdout);
    each.waiting.clear();
    std::ranges::sort(each.timed, {}, [](const Trial& trial) {
      return 2 * trial.timing.alone + trial.timing.overlapped;
    });
  }
}

Weight weight_of(const Settings& settings, int k, int n) {
  if (const std::string& prefix = settings.words("saved"); !prefix.empty()) {
    std::ostringstream file;
    file << std::ifstream(text("{}{}x{}", prefix, k, n), std::ios::binary).rdbuf();
    return unarchive(std::as_bytes(std::span(file.view())));
  }
  if (settings.number("exl2") != 0)
    return testing::random_mixed_weight({{k / 8, 5, 16}, {k - k / 8, 4, 8}}, n);
  const testing::IntegerWeightSpec spec{k, n, settings.number("bits"), settings.number("group"),
                                        settings.number("zeros") == 0};
  if (settings.number("exl3") != 0) {
    Weight weight = testing::random_weight_of(Element::kTrellis3Inst, {k, n, spec.bits, k});
    weight.scale = {};
    return weight;
  }
  if (settings.number("qqq") != 0) {
    Weight weight = testing::random_weight(spec);
    Tensor& scales = weight.scale.values;
    for (int64_t i = 0; i < scales.size(); ++i)
      store_float(scales.dtype(), scales.mutable_data(), i, 4 + static_cast<float>(i % 29) / 4);
    weight.rounding = Rounding::kInt8;
    return weight;
  }
  return settings.number("fp8") != 0 ? testing::random_weight_of(Element::kE4M3, spec)
                                     : testing::random_weight(spec);
}

void tune(const Settings& settings) {
  const Stopwatch stopwatch;
  const std::vector<int> sizes = settings.numbers("shapes");
  const std::vector<int> all_rows = settings.numbers("rows");
  std::deque<TrialLayer> layers;
  std::vector<Case> cases;
  for (size_t i = 0; i + 1 < sizes.size(); i += 2) {
    const TrialLayer& layer =
        layers.emplace_back(weight_of(settings, sizes[i], sizes[i + 1]),
                            Use{settings.number("bf16") != 0 ? DType::kBF16 : DType::kF16,
                                settings.number("portable") != 0, settings.number("bytes") != 0,
                                std::ranges::max(all_rows)});
    for (const int rows : all_rows) {
      std::vector<Schedule> schedules = cuda::candidate_schedules(layer.problem(), rows);
      std::ranges::stable_sort(schedules, {}, [&](const Schedule& schedule) {
        return cuda::estimated_microseconds(layer.problem(), schedule, rows);
      });
      // Long calls differ less, and take the most time to compare.
      schedules.resize(
          std::min<size_t>(schedules.size(), settings.number("candidates") / (rows > 256 ? 3 : 1)));
      Case& added = cases.emplace_back(Case{&layer, rows, {}, {}});
      for (const Schedule& schedule : schedules) added.waiting.push_back({schedule, "", {}});
    }
  }
  std::puts(
      "blocks,strips,record,m,round,change,engine,scaling,rows,warp_strips,slice_warps,k_slices,"
      "cluster,stage_blocks,weight_stages,x_stages,batch_steps,staged,channel_tiles,granule,"
      "window,estimate,alone,overlapped,error");
  time_waiting(cases, stopwatch, 0);
  std::vector<Measurement> measurements;
  for (const Case& each : cases) {
    for (const Trial& trial : each.timed)
      measurements.push_back(
          {&each.layer->problem(), trial.schedule, each.rows, trial.timing.alone});
  }
  for (int round = 1; round <= settings.number("rounds"); ++round) {
    for (Case& each : cases) {
      for (int i = 0; i < std::min<int64_t>(settings.number("varied"), std::ssize(each.timed));
           ++i) {
        for (const Trial& trial :
             variations_of(each.layer->problem(), each.timed[i].schedule, each.rows)) {
          each.waiting.push_back(trial);
        }
      }
    }
    time_waiting(cases, stopwatch, round);
  }
  if (settings.number("fit") != 0) print_fitted_costs(measurements);
}

}  // namespace
}  // namespace bitkiln::tune

int main(int count, char** words) {
  try {
    bitkiln::tune::tune({count, words});
  } catch (const std::exception& error) {
    bitkiln::warn(error.what());
    return 1;
  }
}
