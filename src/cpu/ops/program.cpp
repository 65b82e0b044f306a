#include "cpu/ops/program.hpp"

#include <cmath>
#include <utility>

namespace bitkiln::cpu {

Program::Program(const ops::Step& of, Isa isa, int threads,
                 const std::function<void(Program&)>& write)
    : step(of), kernels(kernels_of(isa)), workers(threads), element_bytes_(size_of(of.dtype)) {
  write(*this);
  end_row_work();
  operands.allocate(1);
  attention.allocate(1);
  scratch_.allocate(workers);
  schedule_.emplace(std::move(stages_), workers);
}

std::string Program::describe() const {
  std::string lines;
  for (const Stage& stage : schedule_->stages()) lines += stage.name + "\n";
  return lines;
}

void Program::add_stage(std::string name, std::function<int64_t()> count_items, RunItems run,
                        int64_t grain) {
  end_row_work();
  stages_.push_back({std::move(name), std::move(count_items),
                     [this, run = std::move(run)](int64_t first, int64_t end, int worker) {
                       run(first, end, scratch_.floats(worker));
                     },
                     grain});
}

void Program::add_stage(std::string name, int64_t items, RunItems run, int64_t grain) {
  add_stage(
      std::move(name), [items] { return items; }, std::move(run), grain);
}

void Program::add_rows(const std::string& name, int64_t rows, int64_t floats, RunRow run) {
  if (rows != row_work_.rows) end_row_work();
  row_work_.name += row_work_.parts.empty() ? name : ", " + name;
  row_work_.rows = rows;
  row_work_.floats += floats;
  row_work_.parts.push_back(std::move(run));
}

void Program::end_row_work() {
  if (row_work_.parts.empty()) return;
  RowWork work = std::exchange(row_work_, {});
  const auto run = [parts = std::move(work.parts)](int64_t first, int64_t end, float* scratch) {
    for (int64_t row = first; row < end; ++row) {
      for (const RunRow& part : parts) part(row, scratch);
    }
  };
  add_stage(std::move(work.name), work.rows, run, row_grain(work.floats));
}

void Program::normalize(const ops::RmsNorm& norm, float* values, int64_t count,
                        float* spare) const {
  if (!norm) return;
  load(norm.weight, 0, count, spare);
  const float mean = kernels.elements->sum_of_squares(values, count) / static_cast<float>(count);
  kernels.elements->weigh(values, count, 1 / std::sqrt(mean + norm.epsilon), norm.offset, spare);
}

}  // namespace bitkiln::cpu
