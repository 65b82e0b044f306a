#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/step_ops.hpp"
#include "cpu/ops/schedule.hpp"
#include "cpu/runtime/dispatch.hpp"
#include "cpu/runtime/worker_floats.hpp"

namespace bitkiln::cpu {

// Memory that operations use one after another. Each says what it needs while the program is
// written, and asks for the address when it runs.
class Arena {
 public:
  void require(int64_t bytes) { floats_ = std::max(floats_, ceil_div(bytes, 4)); }
  void allocate(int copies) { memory_.emplace(copies, floats_); }

  float* floats(int copy = 0) const { return memory_->of(copy); }
  std::byte* bytes() const { return reinterpret_cast<std::byte*>(floats()); }

 private:
  int64_t floats_ = 0;
  std::optional<WorkerFloats> memory_;
};

// A step's stages for one number of workers, and what they share. Stages refer to it and to the
// step's operations.
class Program {
 public:
  using RunItems = std::function<void(int64_t first, int64_t end, float* scratch)>;
  using RunRow = std::function<void(int64_t row, float* scratch)>;

  // `write` adds the stages.
  Program(const ops::Step& of, Isa isa, int threads, const std::function<void(Program&)>& write);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  void run(const Threads& threads) { schedule_->run(threads); }
  std::string describe() const;

  void add_stage(std::string name, std::function<int64_t()> count_items, RunItems run,
                 int64_t grain = 1);
  void add_stage(std::string name, int64_t items, RunItems run, int64_t grain = 1);

  // Sets Stage::weights of the stage that was added last.
  void set_weights(std::vector<Weights> weights) { stages_.back().weights = std::move(weights); }

  // Work that goes through about `floats` numbers in each row. It joins such work just before it
  // on as many rows, with no barrier in between, so it may depend only on its own row of that.
  void add_rows(const std::string& name, int64_t rows, int64_t floats, RunRow run);

  // How many rows of this many numbers are worth another thread.
  static int64_t row_grain(int64_t floats) { return ceil_div(4096, floats); }

  // Each worker has this much memory of its own for the time of one item.
  void require_scratch(int64_t floats) { scratch_.require(4 * floats); }

  // Element `index` of an array of the step's dtype.
  std::byte* at(const void* array, int64_t index) const {
    return static_cast<std::byte*>(const_cast<void*>(array)) + index * element_bytes_;
  }
  const std::byte* at(const ops::Columns& array, int64_t row, int64_t column = 0) const {
    return at(array.data, row * array.stride + column);
  }
  void load(const void* source, int64_t count, float* values) const {
    kernels.rows->load(step.dtype, source, count, values);
  }
  void load(const Reals& source, int64_t first, int64_t count, float* values) const {
    kernels.rows->load(source.dtype, source.at(first), count, values);
  }
  void store(const float* values, int64_t count, void* destination) const {
    kernels.rows->store(values, count, step.dtype, destination);
  }

  // Applies the norm, if it is present. `spare` is scratch for as many floats.
  void normalize(const ops::RmsNorm& norm, float* values, int64_t count, float* spare) const;

  // The slot of one of the step's rows.
  int64_t slot_of(int64_t row) const {
    return std::max(step.sequences.lengths[row / step.tokens], 0) + row % step.tokens;
  }

  const ops::Step& step;
  const Kernels& kernels;
  const int workers;
  Arena operands;   // the prepared rows of multiplications
  Arena attention;  // queries and partial results, which are read while `operands` is written

 private:
  struct RowWork {
    std::string name;
    int64_t rows = 0;
    int64_t floats = 0;
    std::vector<RunRow> parts;
  };

  void end_row_work();

  int64_t element_bytes_;
  Arena scratch_;
  RowWork row_work_;
  std::vector<Stage> stages_;
  std::optional<Schedule> schedule_;
};

}  // namespace bitkiln::cpu
