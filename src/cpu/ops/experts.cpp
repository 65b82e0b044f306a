// Multiplications by a stack of experts. The strips of all the chosen experts are one stage.
#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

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
  RoutedProduct(Program& program, const ops::Multiply& op)
      : program_(program),
        op_(op),
        layer_(layer_of(*op.matrix.backend)),
        y_bytes_(op.matrix.outputs * size_of(program.step.dtype)),
        routes_(op.rows) {
    // No token chooses an expert twice.
    const int64_t most_rows = std::min(program.step.rows(), kMaxGroupRows);
    int64_t bytes_per_route = 0;
    for (int64_t rows = 1; rows <= most_rows; ++rows) {
      // The groups keep the workers busy, so each is planned as if for one.
      const Plan plan(layer_, rows, program.step.dtype, 1);
      if (plan.batch_rows < rows) break;
      plans_.push_back(plan);
      bytes_per_route = std::max(bytes_per_route, ceil_div(group_bytes(rows), rows));
      program.require_scratch(plan.scratch_bytes / 4);
    }
    program.operands.require(op.rows * bytes_per_route);
    groups_.reserve(std::min(op.rows, op.matrix.experts + op.rows / std::ssize(plans_)));
  }

  void sort_routes() {
    std::iota(routes_.begin(), routes_.end(), 0);
    std::ranges::sort(routes_, {}, [&](int32_t route) { return std::pair(op_.ids[route], route); });
    groups_.clear();
    strips_ = 0;
    int64_t operands = 0;
    for (auto first = routes_.begin(); first != routes_.end();) {
      const int32_t expert = op_.ids[*first];
      const auto end = std::partition_point(
          first, routes_.end(), [&](int32_t route) { return op_.ids[route] == expert; });
      const int64_t rows = even_part(end - first, std::ssize(plans_));
      groups_.push_back({expert, first - routes_.begin(), rows, operands, strips_});
      operands += group_bytes(rows);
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

  bool needs_finish() const { return layer_.after || std::ssize(groups_) < op_.rows; }

  void finish(int64_t position, float* scratch) const {
    const Group& group = *group_with(position, &Group::position);
    const Call call = call_of(group);
    const int64_t row = position - group.position;
    if (layer_.after) transform_products(batch_of(group, call), row, scratch);
    if (group.rows == 1) return;
    std::copy_n(static_cast<const std::byte*>(call.y) + row * y_bytes_, y_bytes_, y_at(position));
  }

 private:
  struct Group {
    int64_t expert;
    int64_t position;
    int64_t rows;
    int64_t operands;  // an offset into Program::operands
    int64_t first_strip;
  };

  // The results follow the operands, until they are copied to their routes' rows.
  int64_t group_bytes(int64_t rows) const {
    return plans_[rows - 1].scratch + round_up(rows * y_bytes_, 64);
  }

  const Group* group_with(int64_t index, int64_t Group::*first) const {
    return &std::ranges::upper_bound(groups_, index, {}, first)[-1];
  }

  std::byte* y_at(int64_t position) const {
    return static_cast<std::byte*>(op_.y) + routes_[position] * y_bytes_;
  }

  // It has no x, and a stride of 0, so that each row can bring its own.
  Call call_of(const Group& group) const {
    const ops::Matrix& matrix = op_.matrix;
    std::byte* operands = program_.operands.bytes() + group.operands;
    return {.packed = matrix.weights + group.expert * matrix.expert_stride,
            .dtype = program_.step.dtype,
            .rows = group.rows,
            .y = group.rows == 1 ? y_at(group.position) : operands + plans_[group.rows - 1].scratch,
            .bias = matrix.bias ? matrix.bias.at(group.expert * matrix.outputs) : nullptr,
            .bias_dtype = matrix.bias.dtype,
            .workspace = operands};
  }

  Batch batch_of(const Group& group, const Call& call) const {
    return {layer_, plans_[group.rows - 1], call, 0, group.rows};
  }

  const Program& program_;
  const ops::Multiply& op_;
  const Layer& layer_;
  int64_t y_bytes_;
  std::vector<Plan> plans_;  // for 1 row, 2 rows, ...
  std::vector<int32_t> routes_;
  std::vector<Group> groups_;  // has room for the most that there can be
  int64_t strips_ = 0;
};

}  // namespace

void add_routed(Program& program, const ops::Multiply& op) {
  const auto product = std::make_shared<RoutedProduct>(program, op);
  const ops::Matrix& matrix = op.matrix;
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
      "scatter routes", [=, &op] { return product->needs_finish() ? op.rows : 0; },
      [=](int64_t position, int64_t end, float* scratch) {
        for (; position < end; ++position) product->finish(position, scratch);
      },
      Program::row_grain(matrix.outputs));
}

}  // namespace bitkiln::cpu
