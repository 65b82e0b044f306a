#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "backend/step_ops.hpp"

// A decoder-only language model as plain data. It borrows every weight.
namespace bitkiln::model {

// Layers that take the same input. Their outputs, side by side, are the parts that a block needs,
// and no part is split between two layers.
using Projections = std::vector<ops::Matrix>;

struct Attention {
  Projections inputs;  // queries, keys, values
  ops::Matrix output;
  ops::AttentionSettings settings;
  std::optional<size_t> rotary;  // which of the rotary tables
};

inline std::array<int64_t, 3> part_widths(const ops::AttentionSettings& settings) {
  const int64_t keys = settings.key_heads * settings.head_dim;
  return {settings.heads * settings.head_dim * (settings.gated ? 2 : 1), keys, keys};
}

struct DeltaRule {
  Projections inputs;  // qkv, z, b, a
  ops::Matrix output;
  ops::DeltaRuleSettings settings;
};

inline std::array<int64_t, 4> part_widths(const ops::DeltaRuleSettings& settings) {
  const int64_t values = settings.value_heads * settings.value_dim;
  return {2 * settings.key_heads * settings.key_dim + values, values, settings.value_heads,
          settings.value_heads};
}

template <class Layer>
struct GatedMlp {
  std::vector<Layer> inputs;  // gate, up; as in Projections
  Layer output;
  ops::GatedActivation activation;
  bool alternates = false;  // one layer gives a gate, its up, the next gate, and so on
};

using Mlp = GatedMlp<ops::Matrix>;
using Experts = GatedMlp<ops::ExpertStacks>;

struct Mixture {
  ops::Matrix router;
  int64_t top_k = 0;
  bool renormalizes = false;
  Experts experts;
  std::optional<Mlp> shared;
  std::optional<ops::Matrix> shared_gate;
};

// A half of a block: residual += scale · after(body(before(residual))).
template <class... Bodies>
struct Branch {
  ops::RmsNorm before;
  std::variant<Bodies...> body;
  ops::RmsNorm after;  // or absent
  float scale = 1;
};

struct Block {
  Branch<Attention, DeltaRule> mixer;
  Branch<Mlp, Mixture> mlp;
};

struct Model {
  DType dtype = DType::kBF16;
  int64_t width = 0;
  const void* embedding = nullptr;  // [vocabulary, width], unless the next is present
  std::optional<ops::Matrix> packed_embedding;
  int64_t vocabulary = 0;
  float embedding_scale = 1;
  std::vector<Block> blocks;
  ops::RmsNorm norm;
  ops::Matrix head;
  float logit_scale = 1;
  float logit_cap = 0;
};

// What changes as a batch of sequences grows.
struct State {
  ops::Sequences sequences;
  std::vector<ops::RotaryTable> rotary;
  std::vector<std::variant<ops::KeyValueCache, ops::DeltaRuleCache>> caches;  // one for each block
};

// What one step is to do.
struct Request {
  int64_t tokens = 1;                // 0 only samples from the scores as they are
  const void* embeddings = nullptr;  // [batch, tokens, width], in place of the embedding's rows
  float* scores = nullptr;           // [batch, head.outputs], for each sequence's last token
  std::optional<ops::Sampler> sampler;
};

}  // namespace bitkiln::model
