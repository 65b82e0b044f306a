#include "cpu/ops/attention_layer.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {

void AttentionLayer::append(int64_t row, float* scratch) const {
  const int64_t size = settings.head_dim;
  const int64_t sequence = row / program.step.tokens;
  const int64_t slot = program.slot_of(row);
  const auto load_head = [&](const std::byte* source, const ops::RmsNorm& norm, float* values) {
    program.load(source, size, values);
    program.normalize(norm, values, size, scratch + size);
    const ops::RotaryTable& table = op.rotary;
    if (table.width == 0) return;
    program.kernels.elements->rotate_halves(
        values, table.width,
        table.data + sequence * table.batch_stride + std::min(slot, table.slots - 1) * table.width);
  };
  for (int64_t head = 0; head < settings.heads; ++head) {
    load_head(program.at(op.queries, row, query_column(head)), settings.query_norm,
              query(row, head));
  }
  program.kernels.rows->scale(query(row, 0), settings.heads * size, settings.scale);
  // Of the rows that a cache too small for the step would put in one place, only the last writes.
  if (program.step.tokens - row % program.step.tokens > op.cache.capacity) return;
  for (int64_t head = 0; head < settings.key_heads; ++head) {
    load_head(program.at(op.keys, row, head * size), settings.key_norm, scratch);
    program.store(scratch, size, cached(op.cache.keys, sequence, head, slot));
    std::copy(program.at(op.values, row, head * size),
              program.at(op.values, row, (head + 1) * size),
              cached(op.cache.values, sequence, head, slot));
  }
}

Slots AttentionLayer::visible(int64_t row) const {
  const int64_t end = program.slot_of(row) + 1;
  const int64_t capacity = op.cache.capacity;
  const int64_t window = settings.window > 0 ? std::min(settings.window, capacity) : capacity;
  const int64_t start = program.step.sequences.starts[row / program.step.tokens];
  return {std::clamp<int64_t>(std::max(start, end - window), 0, end), end};
}

int64_t AttentionLayer::block_of(const Slots& slots) const {
  return std::min({slots.count(), kBlockKeys, op.cache.capacity - slots.first % op.cache.capacity});
}

std::byte* AttentionLayer::cached(void* array, int64_t sequence, int64_t key_head,
                                  int64_t slot) const {
  const int64_t capacity = op.cache.capacity;
  const int64_t place = (sequence * settings.key_heads + key_head) * capacity + slot % capacity;
  return program.at(array, place * settings.head_dim);
}

void AttentionLayer::finish(int64_t row, int64_t head, float* sums, float peak, float total,
                            float* scratch) const {
  const int64_t size = settings.head_dim;
  if (visible(row).count() == 0) {
    std::fill_n(sums, size, 0.0F);
  } else {
    const Reals& sinks = settings.sinks;
    if (sinks) total += std::exp(load_float(sinks.dtype, sinks.data, head) - peak);
    program.kernels.rows->scale(sums, size, 1 / total);
    if (settings.gated) {
      program.load(program.at(op.queries, row, query_column(head) + size), size, scratch);
      program.kernels.elements->gate(sums, size, scratch);
    }
  }
  program.store(sums, size, program.at(op.y, (row * settings.heads + head) * size));
}

void add(Program& program, const ops::Attend& op) {
  const AttentionLayer layer(program, op);
  const ops::AttentionSettings& settings = op.settings;
  program.attention.require(4 * layer.query_floats());
  program.require_scratch(2 * settings.head_dim);
  program.add_rows("rotate and append", program.step.rows(),
                   (settings.heads + 2 * settings.key_heads) * settings.head_dim,
                   [layer](int64_t row, float* scratch) { layer.append(row, scratch); });
  const int64_t tokens = program.step.tokens;
  const bool fills_tiles = 2 * tokens * layer.group >= program.kernels.products->tile_queries;
  (tokens > 1 && fills_tiles ? add_tiled_attention : add_split_attention)(program, layer);
}

}  // namespace bitkiln::cpu
