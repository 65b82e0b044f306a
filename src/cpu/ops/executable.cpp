#include "cpu/ops/executable.hpp"

#include <algorithm>
#include <climits>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "base/usable_cpus.hpp"
#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {
namespace {

void add_operations(Program& program) {
  std::vector<const ops::Multiply*> siblings;
  const auto end_siblings = [&] {
    if (!siblings.empty()) add(program, std::exchange(siblings, {}));
  };
  for (const ops::Op& op : program.step.ops) {
    std::visit(
        [&]<class Op>(const Op& own) {
          if constexpr (!std::is_same_v<Op, ops::Multiply>) {
            end_siblings();
            add(program, own);
          } else if (own.ids != nullptr) {
            end_siblings();
            add_routed(program, own);
          } else {
            if (!siblings.empty() && siblings.front()->x.data != own.x.data) end_siblings();
            siblings.push_back(&own);
          }
        },
        op);
  }
  end_siblings();
}

class CpuExecutable final : public ops::Executable {
 public:
  CpuExecutable(ops::Step step, Isa isa) : step_(std::move(step)), isa_(isa) {}

  void run(const Threads& threads, void* /*stream*/) override {
    // Waiting workers spin, so any beyond a container's quota would only use it up. torch's own
    // count ignores that quota.
    static const std::optional<int> quota = cpu_quota();
    const int workers = std::min(threads.count(), quota.value_or(INT_MAX));
    if (!program_ || program_->workers != workers) {
      program_.emplace(step_, isa_, workers, add_operations);
    }
    program_->run(threads);
  }

  std::string describe() const override {
    return Program(step_, isa_, 1, add_operations).describe();
  }

 private:
  ops::Step step_;
  Isa isa_;
  std::optional<Program> program_;
};

}  // namespace

std::unique_ptr<ops::Executable> make_executable(ops::Step step, Isa isa) {
  return std::make_unique<CpuExecutable>(std::move(step), isa);
}

}  // namespace bitkiln::cpu
