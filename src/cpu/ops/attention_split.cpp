#include <algorithm>
#include <cmath>
#include <limits>

#include "base/text.hpp"
#include "cpu/ops/attention_layer.hpp"

namespace bitkiln::cpu {
namespace {

constexpr int64_t kMaxSplits = 16;

// The number depends on nothing but the row's own keys, and so neither does its result.
int64_t splits_of(const Slots& slots) {
  return std::clamp<int64_t>(ceil_div(slots.count(), kBlockKeys), 1, kMaxSplits);
}

// The running softmax of one key head's queries over one split of a row's keys.
struct Partial {
  static int64_t floats(const AttentionLayer& layer) {
    return round_up(layer.group * (layer.settings.head_dim + 2), 16);
  }

  Partial(const AttentionLayer& layer, int64_t row, int64_t key_head, int64_t split)
      : sums(layer.program.attention.floats() + layer.query_floats() +
             ((row * layer.settings.key_heads + key_head) * kMaxSplits + split) * floats(layer)),
        peaks(sums + layer.group * layer.settings.head_dim),
        totals(peaks + layer.group) {}

  float* sums;  // [group][head_dim]
  float* peaks;
  float* totals;
};

void prefetch(const std::byte* first, const std::byte* end) {
  for (; first < end; first += 64) __builtin_prefetch(first);
}

void attend(const AttentionLayer& layer, int64_t row, int64_t key_head, int64_t split,
            float* scores) {
  const Slots all = layer.visible(row);
  const int64_t splits = splits_of(all);
  if (split >= splits) return;
  const Program& program = layer.program;
  const ElementKernels& elements = *program.kernels.elements;
  const int64_t size = layer.settings.head_dim;
  const int64_t sequence = row / program.step.tokens;
  const Partial partial(layer, row, key_head, split);
  std::fill_n(partial.sums, Partial::floats(layer), 0.0F);
  std::fill_n(partial.peaks, layer.group, std::numeric_limits<float>::lowest());
  Slots left{all.first + all.count() * split / splits,
             all.first + all.count() * (split + 1) / splits};
  for (int64_t keys = 0; (keys = layer.block_of(left)) > 0; left.first += keys) {
    const std::byte* values = layer.cached(layer.op.cache.values, sequence, key_head, left.first);
    program.kernels.products->dot_products(
        {program.step.dtype, layer.cached(layer.op.cache.keys, sequence, key_head, left.first),
         layer.query(row, key_head * layer.group), scores, kBlockKeys, layer.group, keys, size});
    for (int64_t i = 0; i < layer.group; ++i) {
      prefetch(program.at(values, keys * size * i / layer.group),
               program.at(values, keys * size * (i + 1) / layer.group));
      float* own = scores + i * kBlockKeys;
      if (layer.settings.soft_cap != 0) elements.soft_cap(own, keys, layer.settings.soft_cap);
      const float peak = elements.largest(own, keys);
      if (peak > partial.peaks[i]) {
        if (partial.totals[i] != 0) {
          const float rescale = std::exp(partial.peaks[i] - peak);
          program.kernels.rows->scale(partial.sums + i * size, size, rescale);
          partial.totals[i] *= rescale;
        }
        partial.peaks[i] = peak;
      }
      partial.totals[i] += elements.exponentiate(own, keys, partial.peaks[i]);
    }
    program.kernels.products->weighted_sums({program.step.dtype, values, scores, kBlockKeys, 1,
                                             partial.sums, layer.group, size, keys, true});
  }
}

void join_splits(const AttentionLayer& layer, int64_t row, float* sums) {
  const int64_t size = layer.settings.head_dim;
  const int64_t splits = splits_of(layer.visible(row));
  for (int64_t head = 0; head < layer.settings.heads; ++head) {
    const int64_t key_head = head / layer.group;
    const int64_t i = head % layer.group;
    float peak = std::numeric_limits<float>::lowest();
    for (int64_t split = 0; split < splits; ++split) {
      peak = std::max(peak, Partial(layer, row, key_head, split).peaks[i]);
    }
    float total = 0;
    std::fill_n(sums, size, 0.0F);
    for (int64_t split = 0; split < splits; ++split) {
      const Partial partial(layer, row, key_head, split);
      const float rescale = std::exp(partial.peaks[i] - peak);
      total += rescale * partial.totals[i];
      layer.program.kernels.elements->add_scaled(sums, size, rescale, partial.sums + i * size);
    }
    layer.finish(row, head, sums, peak, total, sums + size);
  }
}

}  // namespace

void add_split_attention(Program& program, const AttentionLayer& layer) {
  const ops::AttentionSettings& settings = layer.settings;
  const int64_t rows = program.step.rows();
  const int64_t row_heads = rows * settings.key_heads;
  program.attention.require(
      4 * (layer.query_floats() + row_heads * kMaxSplits * Partial::floats(layer)));
  program.require_scratch(layer.group * kBlockKeys);

  const auto most_splits = std::make_shared<int64_t>();
  const auto count_items = [=] {
    *most_splits = 1;
    for (int64_t row = 0; row < rows; ++row) {
      *most_splits = std::max(*most_splits, splits_of(layer.visible(row)));
    }
    return row_heads * *most_splits;
  };
  const auto run = [=](int64_t first, int64_t end, float* scratch) {
    const int64_t key_heads = layer.settings.key_heads;
    for (int64_t item = first; item < end; ++item) {
      const int64_t row_head = item / *most_splits;
      attend(layer, row_head / key_heads, row_head % key_heads, item % *most_splits, scratch);
    }
  };
  program.add_stage(
      text("attend with split keys, {} heads of {}", settings.heads, settings.head_dim),
      count_items, run);
  program.add_rows("join splits", rows, settings.heads * settings.head_dim,
                   [layer](int64_t row, float* scratch) { join_splits(layer, row, scratch); });
}

}  // namespace bitkiln::cpu
