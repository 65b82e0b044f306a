// Multiplications by experts. The strips of all the chosen ones are one stage, in whatever formats.
#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cpu/linear/backend.hpp"
#include "cpu/linear/stages.hpp"
#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {
namespace {

// Enough rows to repay decoding an expert's weights.
constexpr int64_t kMaxGroupRows = 128;

// Routes are sorted by expert into *groups*, each of which is one batch of the layer. A route's
// *position* is its index in that order.
class RoutedProduct {
 public:
  RoutedProduct(Program& program, ops::MultiplyMixed op)
      : program_(program),
        op_(std::move(op)),
        y_bytes_(op_.matrix.outputs * size_of(program.step.dtype)),
        routes_(op_.rows) {
    int64_t fewest_rows = kMaxGroupRows;
    for (const ops::Matrix& matrix : op_.matrix.stacks) {
      const Stack& stack = stacks_.emplace_back(plan_stack(program, matrix));
      fewest_rows = std::min(fewest_rows, std::ssize(stack.plans));
      transforms_ = transforms_ || stack.layer.after;
    }
    for (int64_t id = 0; id < op_.matrix.experts; ++id) experts_.push_back(find_expert(id));
    groups_.reserve(std::min(op_.rows, op_.matrix.experts + op_.rows / fewest_rows));
  }

  void sort_routes() {
    std::iota(routes_.begin(), routes_.end(), 0);
    std::ranges::sort(routes_, {}, [&](int32_t route) { return std::pair(op_.ids[route], route); });
    groups_.clear();
    strips_ = 0;
    int64_t operands = 0;
    for (auto first = routes_.begin(); first != routes_.end();) {
      const int32_t id = op_.ids[*first];
      const auto end = std::partition_point(first, routes_.end(),
                                            [&](int32_t route) { return op_.ids[route] == id; });
      const Expert expert = experts_[id];
      const int64_t rows = even_part(end - first, std::ssize(expert.stack->plans));
      groups_.push_back({expert, first - routes_.begin(), rows, operands, strips_});
      operands += group_bytes(expert.stack->plans[rows - 1], rows);
      strips_ += count_strips(batch_of(groups_.back(), Call{}));
      first += rows;
    }
  }

  int64_t strips() const { return strips_; }

  void prepare(int64_t position, float* scratch) const {
    const Group& group = *group_with(position, &Group::position);
    Call call = call_of(group);
    call.x = program_.at(op_.x, routes_[position] / op_.routes_per_row);
    prepare_row(batch_of(group, call), position - group.position, scratch);
  }

  void multiply(int64_t first, int64_t end, float* scratch) const {
    for (const Group* group = group_with(first, &Group::first_strip); first < end; ++group) {
      const Call call = call_of(*group);
      const Batch batch = batch_of(*group, call);
      const int64_t own_end = std::min(end - group->first_strip, count_strips(batch));
      multiply_strips(batch, first - group->first_strip, own_end, scratch);
      first = group->first_strip + own_end;
    }
  }

  bool needs_finish() const { return transforms_ || std::ssize(groups_) < op_.rows; }

  void finish(int64_t position, float* scratch) const {
    const Group& group = *group_with(position, &Group::position);
    const Call call = call_of(group);
    const int64_t row = position - group.position;
    if (group.expert.stack->layer.after) transform_products(batch_of(group, call), row, scratch);
    if (group.rows == 1) return;
    std::copy_n(static_cast<const std::byte*>(call.y) + row * y_bytes_, y_bytes_, y_at(position));
  }

 private:
  struct Stack {
    const ops::Matrix& matrix;
    const Layer& layer;
    std::vector<Plan> plans;  // for 1 row, 2 rows, ...
  };

  struct Expert {
    const Stack* stack;
    int64_t place;
  };

  struct Group {
    Expert expert;
    int64_t position;
    int64_t rows;
    int64_t operands;  // an offset into Program::operands
    int64_t first_strip;

    const Plan& plan() const { return expert.stack->plans[rows - 1]; }
  };

  Stack plan_stack(Program& program, const ops::Matrix& matrix) const {
    Stack stack{matrix, layer_of(*matrix.backend), {}};
    // No token chooses an expert twice.
    const int64_t most_rows = std::min(program.step.rows(), kMaxGroupRows);
    for (int64_t rows = 1; rows <= most_rows; ++rows) {
      // The groups keep the workers busy, so each is planned as if for one.
      const Plan plan(stack.layer, rows, program.step.dtype, 1);
      if (plan.batch_rows < rows) break;
      stack.plans.push_back(plan);
      program.operands.require(op_.rows * ceil_div(group_bytes(plan, rows), rows));
      program.require_scratch(plan.scratch_bytes / 4);
    }
    return stack;
  }

  Expert find_expert(int64_t id) const {
    const ops::ExpertStacks& matrix = op_.matrix;
    if (matrix.places == nullptr) return {&stacks_.front(), id};
    for (int64_t i = 0; i < std::ssize(stacks_); ++i) {
      const int64_t place = matrix.places[i * matrix.places_stride() + id];
      if (place >= 0 && place < stacks_[i].matrix.experts) return {&stacks_[i], place};
    }
    fail("expert {} has a place in none of its {} stacks", id, stacks_.size());
  }

  // The results follow the operands, until they are copied to their routes' rows.
  int64_t group_bytes(const Plan& plan, int64_t rows) const {
    return plan.scratch + round_up(rows * y_bytes_, 64);
  }

  const Group* group_with(int64_t index, int64_t Group::*first) const {
    return &std::ranges::upper_bound(groups_, index, {}, first)[-1];
  }

  std::byte* y_at(int64_t position) const {
    return static_cast<std::byte*>(op_.y) + routes_[position] * y_bytes_;
  }

  // It has no x, and a stride of 0, so that each row can bring its own.
  Call call_of(const Group& group) const {
    const auto [stack, place] = group.expert;
    const ops::Matrix& matrix = stack->matrix;
    std::byte* operands = program_.operands.bytes() + group.operands;
    return {.packed = matrix.weights + place * matrix.expert_stride,
            .dtype = program_.step.dtype,
            .rows = group.rows,
            .y = group.rows == 1 ? y_at(group.position) : operands + group.plan().scratch,
            .bias = matrix.bias ? matrix.bias.at(place * matrix.outputs) : nullptr,
            .bias_dtype = matrix.bias.dtype,
            .workspace = operands};
  }

  static Batch batch_of(const Group& group, const Call& call) {
    return {group.expert.stack->layer, group.plan(), call, 0, group.rows};
  }

  const Program& program_;
  ops::MultiplyMixed op_;
  int64_t y_bytes_;
  std::vector<Stack> stacks_;
  std::vector<Expert> experts_;  // by id
  bool transforms_ = false;      // whether any stack transforms its products
  std::vector<int32_t> routes_;
  std::vector<Group> groups_;  // has room for the most that there can be
  int64_t strips_ = 0;
};

}  // namespace

void add_routed(Program& program, const ops::Multiply& op) {
  const ops::Matrix& stack = op.matrix;
  const ops::ExpertStacks lone{{stack}, nullptr, stack.experts, stack.inputs, stack.outputs};
  add(program, ops::MultiplyMixed{lone, op.x, op.y, op.rows, op.ids, op.routes_per_row});
}

void add(Program& program, const ops::MultiplyMixed& op) {
  const auto product = std::make_shared<RoutedProduct>(program, op);
  const ops::ExpertStacks& matrix = op.matrix;
  program.add_stage("sort routes", 1, [=](int64_t, int64_t, float*) { product->sort_routes(); });
  program.add_stage(
      "prepare routes", op.rows,
      [=](int64_t position, int64_t end, float* scratch) {
        for (; position < end; ++position) product->prepare(position, scratch);
      },
      Program::row_grain(matrix.inputs));
  program.add_stage(
      text("multiply {} experts [{}, {}]", matrix.experts, matrix.outputs, matrix.inputs),
      [=] { return product->strips(); },
      [=](int64_t first, int64_t end, float* scratch) { product->multiply(first, end, scratch); });
  program.add_stage(
      "scatter routes", [product, rows = op.rows] { return product->needs_finish() ? rows : 0; },
      [=](int64_t position, int64_t end, float* scratch) {
        for (; position < end; ++position) product->finish(position, scratch);
      },
      Program::row_grain(matrix.outputs));
}

}  // namespace bitkiln::cpu
