#pragma once

#include <cstdint>

#include "backend/step_ops.hpp"
#include "cpu/ops/program.hpp"

namespace bitkiln::cpu {

// Keys are taken in blocks of at most this many.
constexpr int64_t kBlockKeys = 64;

// The slots from `first` up to `end`.
struct Slots {
  int64_t first;
  int64_t end;

  int64_t count() const { return end - first; }
};

// What both ways to attend share. Each keeps a running softmax for a query: its *peak* is the
// largest score so far, and its *total* the sum of the weights exp(score - peak).
class AttentionLayer {
 public:
  AttentionLayer(const Program& of, const ops::Attend& attend)
      : program(of),
        op(attend),
        settings(attend.settings),
        group(settings.heads / settings.key_heads) {}

  // The floats at the start of Program::attention that hold the queries.
  int64_t query_floats() const {
    return round_up(program.step.rows() * settings.heads * settings.head_dim, 16);
  }
  // Normalized, rotated and scaled.
  float* query(int64_t row, int64_t head) const {
    return program.attention.floats() + (row * settings.heads + head) * settings.head_dim;
  }

  // Fills in the row's queries, and appends its keys and values. Takes 2 · head_dim of scratch.
  void append(int64_t row, float* scratch) const;

  // The keys that a row sees. There are none for padding.
  Slots visible(int64_t row) const;

  // How many of the slots, from the first on, make a block that is contiguous in the cache.
  int64_t block_of(const Slots& slots) const;
  std::byte* cached(void* array, int64_t sequence, int64_t key_head, int64_t slot) const;

  // Writes a head's output from its weighted sum of values. Takes head_dim of scratch.
  void finish(int64_t row, int64_t head, float* sums, float peak, float total,
              float* scratch) const;

  const Program& program;
  const ops::Attend& op;
  const ops::AttentionSettings& settings;
  const int64_t group;  // queries for each key head

 private:
  int64_t query_column(int64_t head) const {
    return head * settings.head_dim * (settings.gated ? 2 : 1);
  }
};

// For few tokens: a row's keys are split among the workers, and the parts joined in a fixed order.
void add_split_attention(Program& program, const AttentionLayer& layer);

// For many: a tile of queries lies across the vectors' lanes, and shares each block of keys.
void add_tiled_attention(Program& program, const AttentionLayer& layer);

}  // namespace bitkiln::cpu
