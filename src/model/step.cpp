#include "model/step.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace bitkiln::model {
namespace {

constexpr int64_t kAlignment = 256;

// Writes the list of operations, and places their arrays in one workspace. Each half of a block
// reuses the same memory: an operation never starts writing before the previous one has ended.
class StepWriter {
 public:
  StepWriter(const Model& model, const State& state, const Request& request, uintptr_t workspace)
      : model_(model),
        state_(state),
        workspace_(workspace),
        step_{model.dtype, state.sequences, request.tokens, {}},
        rows_(step_.rows()) {
    if (request.tokens > 0) {
      add_blocks(request.embeddings);
      add(ops::Advance{});
      if (request.scores != nullptr) add_head(request.scores);
    }
    if (request.sampler) add(ops::Sample{request.scores, model.head.outputs, *request.sampler});
  }

  int64_t workspace_bytes() const { return most_bytes_; }
  ops::Step take() { return std::move(step_); }

 private:
  void add(ops::Op op) { step_.ops.push_back(std::move(op)); }

  void* reserve(int64_t count, DType dtype) {
    const int64_t offset = used_bytes_;
    used_bytes_ += round_up(count * size_of(dtype), kAlignment);
    most_bytes_ = std::max(most_bytes_, used_bytes_);
    return reinterpret_cast<void*>(workspace_ + offset);
  }

  ops::Columns from_column(const ops::Columns& array, int64_t column) const {
    return {static_cast<const std::byte*>(array.data) + column * size_of(model_.dtype),
            array.stride};
  }

  // What a multiplication takes: `ids` is for stacks of experts.
  struct Input {
    ops::Columns x;
    int64_t rows;
    const int32_t* ids = nullptr;
    int64_t routes_per_row = 1;
  };

  Input normalized() const { return {{x_, model_.width}, rows_}; }

  ops::Columns multiply(const ops::Matrix& matrix, const Input& input) {
    void* y = reserve(input.rows * matrix.outputs, model_.dtype);
    add(ops::Multiply{matrix, input.x, y, input.rows, input.ids, input.routes_per_row});
    return {y, matrix.outputs};
  }

  ops::Columns multiply(const ops::ExpertStacks& matrix, const Input& input) {
    if (matrix.places == nullptr) return multiply(matrix.stacks.front(), input);
    void* y = reserve(input.rows * matrix.outputs, model_.dtype);
    add(ops::MultiplyMixed{matrix, input.x, y, input.rows, input.ids, input.routes_per_row});
    return {y, matrix.outputs};
  }

  template <class Layer, size_t kParts>
  std::array<ops::Columns, kParts> project(const std::vector<Layer>& layers, const Input& input,
                                           const std::array<int64_t, kParts>& widths) {
    std::array<ops::Columns, kParts> parts;
    size_t part = 0;
    for (const Layer& layer : layers) {
      const ops::Columns y = multiply(layer, input);
      for (int64_t column = 0; column < layer.outputs; column += widths[part++]) {
        parts[part] = from_column(y, column);
      }
    }
    return parts;
  }

  // Each add_body() gives an AddAndNorm with only its branch set.
  ops::AddAndNorm add_body(const Attention& attention, size_t block) {
    const auto [queries, keys, values] =
        project(attention.inputs, normalized(), part_widths(attention.settings));
    void* y = reserve(rows_ * attention.output.inputs, model_.dtype);
    add(ops::Attend{attention.settings, queries, keys, values,
                    attention.rotary ? state_.rotary.at(*attention.rotary) : ops::RotaryTable{},
                    std::get<ops::KeyValueCache>(state_.caches[block]), y});
    return branch_of(multiply(attention.output, {{y, attention.output.inputs}, rows_}));
  }

  ops::AddAndNorm add_body(const DeltaRule& rule, size_t block) {
    const auto [qkv, z, b, a] = project(rule.inputs, normalized(), part_widths(rule.settings));
    void* y = reserve(rows_ * rule.output.inputs, model_.dtype);
    add(ops::DeltaRule{rule.settings, qkv, z, b, a,
                       std::get<ops::DeltaRuleCache>(state_.caches[block]), y});
    return branch_of(multiply(rule.output, {{y, rule.output.inputs}, rows_}));
  }

  ops::AddAndNorm add_body(const Mlp& mlp, size_t /*block*/) {
    return branch_of(add_mlp(mlp, normalized()));
  }

  ops::AddAndNorm add_body(const Mixture& mixture, size_t /*block*/) {
    ops::AddAndNorm sum;
    sum.router = {multiply(mixture.router, normalized()).data, mixture.router.outputs,
                  mixture.top_k, mixture.renormalizes};
    if (mixture.shared_gate) sum.shared_gate = multiply(*mixture.shared_gate, normalized()).data;
    if (mixture.shared) sum.shared = add_mlp(*mixture.shared, normalized()).data;
    const int64_t routes = rows_ * mixture.top_k;
    auto* ids = static_cast<int32_t*>(reserve(routes, DType::kI32));
    add(ops::ChooseExperts{sum.router, ids});
    sum.branch = add_mlp(mixture.experts, {normalized().x, routes, ids, mixture.top_k}).data;
    return sum;
  }

  static ops::AddAndNorm branch_of(const ops::Columns& y) {
    ops::AddAndNorm sum;
    sum.branch = y.data;
    return sum;
  }

  template <class Layer>
  ops::Columns add_mlp(const GatedMlp<Layer>& mlp, const Input& input) {
    const int64_t width = mlp.output.inputs;
    auto [gate, up] = project(mlp.inputs, input, std::array{width, width});
    if (mlp.alternates) up = from_column(gate, 1);
    void* y = reserve(input.rows * width, model_.dtype);
    add(ops::Activate{mlp.activation, gate, up, mlp.alternates ? 2 : 1, y, input.rows, width});
    return multiply(mlp.output, {{y, width}, input.rows, input.ids});
  }

  void add_sum(ops::AddAndNorm sum, const ops::RmsNorm& next_norm) {
    sum.residual = residual_;
    sum.x = x_;
    sum.width = model_.width;
    sum.norm = next_norm;
    add(sum);
  }

  template <class... Bodies>
  void add_branch(const Branch<Bodies...>& branch, size_t block, const ops::RmsNorm& next_norm) {
    const int64_t lasting_bytes = used_bytes_;
    ops::AddAndNorm sum =
        std::visit([&](const auto& body) { return add_body(body, block); }, branch.body);
    sum.scale = branch.scale;
    sum.branch_norm = branch.after;
    add_sum(sum, next_norm);
    used_bytes_ = lasting_bytes;
  }

  void add_start(const void* embeddings, const ops::RmsNorm& next_norm) {
    const int64_t lasting_bytes = used_bytes_;
    ops::AddAndNorm start;
    start.starts = true;
    start.scale = embeddings != nullptr ? 1 : model_.embedding_scale;
    if (embeddings != nullptr) {
      start.branch = embeddings;
    } else if (model_.packed_embedding) {
      void* rows = reserve(rows_ * model_.width, model_.dtype);
      add(ops::Embed{*model_.packed_embedding, rows});
      start.branch = rows;
    } else {
      start.branch = model_.embedding;
      start.vocabulary = model_.vocabulary;
    }
    add_sum(start, next_norm);
    used_bytes_ = lasting_bytes;
  }

  void add_blocks(const void* embeddings) {
    residual_ = static_cast<float*>(reserve(rows_ * model_.width, DType::kF32));
    x_ = reserve(rows_ * model_.width, model_.dtype);
    const std::vector<Block>& blocks = model_.blocks;
    const auto norm_before = [&](size_t block) {
      return block < blocks.size() ? blocks[block].mixer.before : model_.norm;
    };
    add_start(embeddings, norm_before(0));
    for (size_t i = 0; i < blocks.size(); ++i) {
      add_branch(blocks[i].mixer, i, blocks[i].mlp.before);
      add_branch(blocks[i].mlp, i, norm_before(i + 1));
    }
  }

  void add_head(float* scores) {
    const ops::Columns last_tokens =
        from_column({x_, step_.tokens * model_.width}, (step_.tokens - 1) * model_.width);
    const ops::Columns logits = multiply(model_.head, {last_tokens, state_.sequences.batch});
    add(ops::Score{logits.data, scores, model_.head.outputs, model_.logit_scale, model_.logit_cap});
  }

  const Model& model_;
  const State& state_;
  uintptr_t workspace_;
  ops::Step step_;
  int64_t rows_;
  int64_t used_bytes_ = 0;
  int64_t most_bytes_ = 0;
  float* residual_ = nullptr;
  void* x_ = nullptr;
};

}  // namespace

ops::Step make_step(const Model& model, const State& state, const Request& request,
                    const ops::Allocate& allocate) {
  const int64_t bytes = StepWriter(model, state, request, kAlignment).workspace_bytes();
  return StepWriter(model, state, request, reinterpret_cast<uintptr_t>(allocate(bytes))).take();
}

ops::Step outline_step(const Model& model, std::span<const int64_t> rotary_widths, int64_t batch,
                       int64_t tokens) {
  State state;
  state.sequences.batch = batch;
  for (const int64_t width : rotary_widths) state.rotary.push_back({.width = width});
  for (const Block& block : model.blocks) {
    state.caches.emplace_back();
    if (std::holds_alternative<DeltaRule>(block.mixer.body))
      state.caches.back() = ops::DeltaRuleCache{};
  }
  const Request request{tokens, nullptr, reinterpret_cast<float*>(kAlignment), ops::Sampler{}};
  return StepWriter(model, state, request, kAlignment).take();
}

std::vector<ops::Step> outline_steps(const Model& model, std::span<const int64_t> rotary_widths) {
  constexpr int64_t kMostSequences = 256;
  constexpr int64_t kMostRows = 32768;
  std::vector<ops::Step> steps;
  // A backend keeps each kernel while the rows grow by an eighth, or more.
  for (int64_t rows = 1; rows <= kMostRows; rows += 1 + rows / 8) {
    if (rows <= kMostSequences) {
      steps.push_back(outline_step(model, rotary_widths, rows, 1));
      // After a prompt the head has a row for each sequence, and does not apply the norm itself.
      steps.push_back(outline_step(model, rotary_widths, rows, 2));
    }
    steps.push_back(outline_step(model, rotary_widths, 1, rows));
  }
  return steps;
}

}  // namespace bitkiln::model
