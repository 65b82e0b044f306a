// The operations that take each row on its own.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/linear/backend.hpp"
#include "cpu/linear/lookup.hpp"
#include "cpu/linear/plan.hpp"
#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {
namespace {

// One row's experts, in scratch memory.
struct Choice {
  static int64_t floats(const ops::Router& router) { return 2 * router.experts; }

  Choice(const Program& program, const ops::Router& router, int64_t row, float* scratch)
      : logits(scratch), ids(reinterpret_cast<int32_t*>(scratch + router.experts)) {
    program.load(program.at(router.logits, row * router.experts), router.experts, logits);
    // A NaN must have a place in the order. As in torch.topk it comes first, and spoils the row.
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    std::replace_if(
        logits, logits + router.experts, [](float logit) { return std::isnan(logit); }, kInfinity);
    std::iota(ids, ids + router.experts, 0);
    std::partial_sort(ids, ids + router.top_k, ids + router.experts, [&](int32_t a, int32_t b) {
      return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
    });
  }

  float* logits;
  int32_t* ids;  // the chosen ones first
};

void sum_experts(const Program& program, const ops::AddAndNorm& op, int64_t row, float* sum,
                 float* scratch) {
  const ElementKernels& kernels = *program.kernels.elements;
  const ops::Router& router = op.router;
  const Choice choice(program, router, row, scratch + op.width);
  float* weights = choice.logits;
  float total = kernels.exponentiate(weights, router.experts, weights[choice.ids[0]]);
  if (router.renormalizes) {
    total = 0;
    for (int64_t i = 0; i < router.top_k; ++i) total += weights[choice.ids[i]];
  }
  const auto add_row = [&](const void* array, int64_t index, float weight) {
    program.load(program.at(array, index * op.width), op.width, scratch);
    kernels.add_scaled(sum, op.width, weight, scratch);
  };
  std::fill_n(sum, op.width, 0.0F);
  for (int64_t i = 0; i < router.top_k; ++i) {
    add_row(op.branch, row * router.top_k + i, weights[choice.ids[i]] / total);
  }
  if (op.shared == nullptr) return;
  const auto gate = [&] { return load_float(program.step.dtype, op.shared_gate, row); };
  add_row(op.shared, row, op.shared_gate != nullptr ? 1 / (1 + std::exp(-gate())) : 1);
}

int64_t token_of(const Program& program, int64_t row) {
  const ops::Sequences& sequences = program.step.sequences;
  const int64_t slot = std::min(program.slot_of(row), sequences.slots - 1);
  return sequences.tokens[row / program.step.tokens * sequences.slots + slot];
}

void embed(const Program& program, const ops::AddAndNorm& op, int64_t row, float* values) {
  const int64_t token = token_of(program, row);
  if (token >= 0 && token < op.vocabulary) {
    program.load(program.at(op.branch, token * op.width), op.width, values);
  } else {
    std::fill_n(values, op.width, std::numeric_limits<float>::quiet_NaN());
  }
}

}  // namespace

void add(Program& program, const ops::Embed& op) {
  const ops::Matrix& matrix = op.matrix;
  check_can_look_up(layer_of(*matrix.backend).blueprint);
  program.require_scratch(matrix.inputs);
  const auto run = [&program, &op, &matrix](int64_t row, float* values) {
    if (const int64_t token = token_of(program, row); token >= 0 && token < matrix.outputs) {
      read_channel(*matrix.backend, matrix.weights, token, values);
    } else {
      std::fill_n(values, matrix.inputs, std::numeric_limits<float>::quiet_NaN());
    }
    program.store(values, matrix.inputs, program.at(op.y, row * matrix.inputs));
  };
  program.add_rows("embed", program.step.rows(), 4 * matrix.inputs, run);
}

void add(Program& program, const ops::AddAndNorm& op) {
  const int64_t width = op.width;
  program.require_scratch(2 * width + Choice::floats(op.router));
  const auto run = [&program, &op, width](int64_t row, float* values) {
    float* spare = values + width;
    if (op.vocabulary > 0) {
      embed(program, op, row, values);
    } else if (op.router.logits != nullptr) {
      sum_experts(program, op, row, values, spare);
    } else {
      program.load(program.at(op.branch, row * width), width, values);
    }
    program.normalize(op.branch_norm, values, width, spare);
    float* residual = op.residual + row * width;
    if (op.starts) std::fill_n(residual, width, 0.0F);
    program.kernels.elements->add_scaled(residual, width, op.scale, values);
    std::copy_n(residual, width, values);
    program.normalize(op.norm, values, width, spare);
    program.store(values, width, program.at(op.x, row * width));
  };
  program.add_rows("add and norm", program.step.rows(), width * (1 + op.router.top_k), run);
}

void add(Program& program, const ops::Activate& op) {
  program.require_scratch(4 * op.width);
  program.add_rows("activate", op.rows, op.width, [&program, &op](int64_t row, float* gates) {
    float* ups = gates + op.width;
    const auto load = [&](const ops::Columns& array, float* values) {
      if (op.step == 1) return program.load(program.at(array, row), op.width, values);
      float* both = ups + op.width;
      program.load(program.at(array, row), 2 * op.width - 1, both);
      for (int64_t i = 0; i < op.width; ++i) values[i] = both[2 * i];
    };
    load(op.gate, gates);
    load(op.up, ups);
    const auto [kind, alpha, limit] = op.activation;
    program.kernels.elements->activate(gates, op.width, ups, kind, alpha, limit);
    program.store(gates, op.width, program.at(op.y, row * op.width));
  });
}

void add(Program& program, const ops::ChooseExperts& op) {
  program.require_scratch(Choice::floats(op.router));
  const auto run = [&program, &op](int64_t row, float* scratch) {
    const int64_t top_k = op.router.top_k;
    std::copy_n(Choice(program, op.router, row, scratch).ids, top_k, op.ids + row * top_k);
  };
  program.add_rows("choose experts", program.step.rows(), 4 * op.router.experts, run);
}

void add(Program& program, const ops::Advance& /*op*/) {
  const ops::Step& step = program.step;
  program.add_rows("advance", step.sequences.batch, 1, [&step](int64_t sequence, float*) {
    int32_t& length = step.sequences.lengths[sequence];
    length = static_cast<int32_t>(length + step.tokens);
  });
}

void add(Program& program, const ops::Score& op) {
  constexpr int64_t kScoresPerItem = 4096;
  const int64_t count = program.step.sequences.batch * op.vocabulary;
  const auto run = [&program, &op](int64_t first, int64_t end, float*) {
    float* scores = op.scores + first;
    program.load(program.at(op.logits, first), end - first, scores);
    if (op.scale != 1) program.kernels.rows->scale(scores, end - first, op.scale);
    if (op.cap != 0) program.kernels.elements->soft_cap(scores, end - first, op.cap);
  };
  program.add_stage("score", count, run, kScoresPerItem);
}

}  // namespace bitkiln::cpu
