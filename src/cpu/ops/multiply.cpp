// Multiplications by single layers, packed or dense.
#include <algorithm>
#include <memory>
#include <vector>

#include "base/text.hpp"
#include "cpu/linear/backend.hpp"
#include "cpu/linear/stages.hpp"
#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {
namespace {

// Some rows of one multiplication. Each row is prepared, and then the strips are multiplied.
class Product {
 public:
  virtual ~Product() = default;

  virtual std::string describe() const = 0;
  virtual int64_t operand_bytes() const = 0;
  virtual int64_t scratch_floats() const = 0;
  virtual int64_t strips() const = 0;
  virtual bool has_last_pass() const { return false; }
  // Those of the strips from `first` to `end`, or else to the end of their block of rows.
  virtual Weights weights(int64_t first, int64_t end) const = 0;

  virtual void prepare(int64_t row, std::byte* operands, float* scratch) const = 0;
  virtual void multiply(int64_t first, int64_t end, std::byte* operands, float* scratch) const = 0;
  virtual void last_pass(int64_t /*row*/, std::byte* /*operands*/, float* /*scratch*/) const {}
};

class PackedProduct final : public Product {
 public:
  PackedProduct(const Program& program, const ops::Multiply& op, int64_t first_row, int64_t rows)
      : backend_(*op.matrix.backend),
        layer_(layer_of(backend_)),
        plan_(layer_, op.rows, program.step.dtype, program.workers),
        first_row_(first_row),
        rows_(rows) {
    Routing none;
    call_ = op.call(program.step.dtype, none);
  }

  std::string describe() const override { return backend_.explain(call_.rows, call_.dtype, 0); }
  int64_t operand_bytes() const override { return plan_.scratch; }
  int64_t scratch_floats() const override { return plan_.scratch_bytes / 4; }
  int64_t strips() const override { return count_strips(batch_of(call_)); }
  bool has_last_pass() const override { return static_cast<bool>(layer_.after); }

  Weights weights(int64_t first, int64_t end) const override {
    const Layout& layout = layer_.layout;
    const std::byte* matrix = call_.packed + layer_.blueprint.matrix_offset;
    const int64_t panel = first % layout.panels();
    const int64_t end_panel = std::min(panel + end - first, layout.panels());
    return {{matrix + layout.codes_at(panel, 0), matrix + layout.codes_at(end_panel, 0)},
            {matrix + layout.scales_at(panel, 0), matrix + layout.scales_at(end_panel, 0)}};
  }

  void prepare(int64_t row, std::byte* operands, float* scratch) const override {
    prepare_row(batch_of(call_in(operands)), row, scratch);
  }

  void multiply(int64_t first, int64_t end, std::byte* operands, float* scratch) const override {
    multiply_strips(batch_of(call_in(operands)), first, end, scratch);
  }

  void last_pass(int64_t row, std::byte* operands, float* scratch) const override {
    if (layer_.after) transform_products(batch_of(call_in(operands)), row, scratch);
  }

 private:
  Call call_in(std::byte* operands) const {
    Call call = call_;
    call.workspace = operands;
    return call;
  }

  Batch batch_of(const Call& call) const { return {layer_, plan_, call, first_row_, rows_}; }

  const Backend& backend_;
  const Layer& layer_;
  Plan plan_;
  Call call_;
  int64_t first_row_;
  int64_t rows_;
};

class DenseProduct final : public Product {
 public:
  DenseProduct(const Program& program, const ops::Multiply& op, int64_t first_row, int64_t rows)
      : program_(program),
        op_(op),
        matrix_(op.matrix),
        first_row_(first_row),
        rows_(rows),
        block_rows_(even_part(rows, std::max(kCachedFloats / matrix_.inputs, kLeastBlockRows))),
        block_strips_(ceil_div(matrix_.outputs, kStripChannels)) {}

  std::string describe() const override { return "dense"; }
  int64_t operand_bytes() const override { return 4 * rows_ * matrix_.inputs; }
  int64_t scratch_floats() const override { return (block_rows_ + 1) * kStripChannels; }
  int64_t strips() const override { return ceil_div(rows_, block_rows_) * block_strips_; }

  Weights weights(int64_t first, int64_t end) const override {
    const int64_t channel = first % block_strips_ * kStripChannels;
    const int64_t end_channel = std::min(channel + (end - first) * kStripChannels, matrix_.outputs);
    return {{program_.at(matrix_.weights, channel * matrix_.inputs),
             program_.at(matrix_.weights, end_channel * matrix_.inputs)},
            {}};
  }

  void prepare(int64_t row, std::byte* operands, float* /*scratch*/) const override {
    program_.load(program_.at(op_.x, first_row_ + row), matrix_.inputs, x_of(operands, row));
  }

  void multiply(int64_t first, int64_t end, std::byte* operands, float* scratch) const override {
    const DType dtype = program_.step.dtype;
    float* bias = scratch;
    float* sums = scratch + kStripChannels;
    for (int64_t strip = first; strip < end; ++strip) {
      const int64_t row = strip / block_strips_ * block_rows_;
      const int64_t rows = std::min(block_rows_, rows_ - row);
      const int64_t channel = strip % block_strips_ * kStripChannels;
      const int64_t channels = std::min(kStripChannels, matrix_.outputs - channel);
      program_.kernels.products->dot_products(
          {dtype, program_.at(matrix_.weights, channel * matrix_.inputs), x_of(operands, row), sums,
           kStripChannels, rows, channels, matrix_.inputs});
      if (matrix_.bias) program_.load(matrix_.bias, channel, channels, bias);
      for (int64_t i = 0; i < rows; ++i) {
        program_.kernels.rows->finish(
            sums + i * kStripChannels, channels, {nullptr, 1, matrix_.bias ? bias : nullptr}, dtype,
            program_.at(op_.y, (first_row_ + row + i) * matrix_.outputs + channel));
      }
    }
  }

 private:
  static constexpr int64_t kStripChannels = 32;
  // A block of rows stays in the second-level cache while the weights stream by.
  static constexpr int64_t kCachedFloats = 64 << 10;
  static constexpr int64_t kLeastBlockRows = 24;

  float* x_of(std::byte* operands, int64_t row) const {
    return reinterpret_cast<float*>(operands) + row * matrix_.inputs;
  }

  const Program& program_;
  const ops::Multiply& op_;
  const ops::Matrix& matrix_;
  int64_t first_row_;
  int64_t rows_;
  int64_t block_rows_;
  int64_t block_strips_;
};

// A product's place among those that share its stages.
struct Member {
  std::unique_ptr<const Product> product;
  int64_t operands;  // an offset into Program::operands
  int64_t first_strip;
  int64_t end_strip;
};

std::vector<Weights> weights_of_shares(const std::vector<Member>& members, int workers) {
  const int64_t strips = members.back().end_strip;
  std::vector<Weights> weights;
  for (int worker = 0; worker < workers; ++worker) {
    const int64_t first = strips * worker / workers;
    const int64_t end = strips * (worker + 1) / workers;
    const Member& member = *std::ranges::upper_bound(members, first, {}, &Member::end_strip);
    weights.push_back(
        member.product->weights(first - member.first_strip, end - member.first_strip));
  }
  return weights;
}

void add_batch(Program& program, std::span<const ops::Multiply* const> siblings, int64_t first_row,
               int64_t rows) {
  const auto members = std::make_shared<std::vector<Member>>();
  std::string name;
  int64_t bytes = 0;
  int64_t strips = 0;
  bool has_last_pass = false;
  for (const ops::Multiply* op : siblings) {
    std::unique_ptr<const Product> product;
    if (op->matrix.backend != nullptr) {
      product = std::make_unique<PackedProduct>(program, *op, first_row, rows);
    } else {
      product = std::make_unique<DenseProduct>(program, *op, first_row, rows);
    }
    const Product& own = *product;
    members->push_back({std::move(product), bytes, strips, strips + own.strips()});
    name += text("{} [{}, {}] ({})", name.empty() ? "multiply" : ",", op->matrix.outputs,
                 op->matrix.inputs, own.describe());
    bytes += round_up(own.operand_bytes(), 64);
    strips += own.strips();
    has_last_pass = has_last_pass || own.has_last_pass();
    program.require_scratch(own.scratch_floats());
  }
  program.operands.require(bytes);

  const Arena& arena = program.operands;
  const auto prepare = [&arena, members](int64_t row, float* scratch) {
    for (const Member& each : *members) {
      each.product->prepare(row, arena.bytes() + each.operands, scratch);
    }
  };
  program.add_rows("prepare", rows, std::ssize(siblings) * siblings[0]->matrix.inputs, prepare);
  program.add_stage(name, strips, [&arena, members](int64_t first, int64_t end, float* scratch) {
    for (const Member& each : *members) {
      if (first >= each.end_strip || end <= each.first_strip) continue;
      each.product->multiply(std::max(first, each.first_strip) - each.first_strip,
                             std::min(end, each.end_strip) - each.first_strip,
                             arena.bytes() + each.operands, scratch);
    }
  });
  program.set_weights(weights_of_shares(*members, program.workers));
  if (!has_last_pass) return;
  // This reads the operands' arena, so it must end before any row of the next product is prepared.
  program.add_stage("transform", rows, [&arena, members](int64_t row, int64_t end, float* scratch) {
    for (; row < end; ++row) {
      for (const Member& each : *members) {
        each.product->last_pass(row, arena.bytes() + each.operands, scratch);
      }
    }
  });
}

}  // namespace

void add(Program& program, std::span<const ops::Multiply* const> siblings) {
  constexpr int64_t kMaxBatchRows = 512;
  const int64_t rows = siblings.front()->rows;
  int64_t batch_rows = even_part(rows, kMaxBatchRows);
  for (const ops::Multiply* op : siblings) {
    if (op->matrix.backend == nullptr) continue;
    const Plan plan(layer_of(*op->matrix.backend), rows, program.step.dtype, program.workers);
    batch_rows = std::min(batch_rows, plan.batch_rows);
  }
  for (int64_t first = 0; first < rows; first += batch_rows) {
    add_batch(program, siblings, first, std::min(batch_rows, rows - first));
  }
}

}  // namespace bitkiln::cpu
