#include <algorithm>
#include <limits>

#include "base/text.hpp"
#include "cpu/ops/attention_layer.hpp"

namespace bitkiln::cpu {
namespace {

// Consecutive queries of one sequence and key head, in the order [token][query of the group].
class QueryTile {
 public:
  static int64_t scratch_floats(int64_t lanes, int64_t head_dim) {
    return lanes * (2 * head_dim + kBlockKeys + 4) + kBlockKeys * head_dim;
  }

  QueryTile(const AttentionLayer& layer, int64_t sequence, int64_t key_head, int64_t index,
            float* scratch)
      : layer_(layer),
        program_(layer.program),
        sequence_(sequence),
        key_head_(key_head),
        size_(layer.settings.head_dim),
        lanes_(program_.kernels.products->tile_queries),
        first_(index * lanes_),
        count_(std::min(lanes_, program_.step.tokens * layer.group - first_)),
        queries_(scratch),
        sums_(queries_ + size_ * lanes_),
        totals_(sums_ + size_ * lanes_),
        peaks_(totals_ + lanes_),
        first_keys_(reinterpret_cast<int32_t*>(peaks_ + lanes_)),
        last_keys_(first_keys_ + lanes_),
        scores_(peaks_ + 3 * lanes_),
        block_(scores_ + kBlockKeys * lanes_) {}

  void run() const {
    // The rows of padding come first and see nothing, so they do not widen the range.
    Slots left = layer_.visible(row_of(count_ - 1));
    for (int64_t lane = 0; lane < count_; ++lane) {
      const Slots own = layer_.visible(row_of(lane));
      if (own.count() > 0) left.first = std::min(left.first, own.first);
    }
    start(left.first);
    for (int64_t keys = 0; (keys = layer_.block_of(left)) > 0; left.first += keys) {
      add_block(left.first, keys);
    }
    for (int64_t lane = 0; lane < count_; ++lane) {
      for (int64_t i = 0; i < size_; ++i) block_[i] = sums_[i * lanes_ + lane];
      layer_.finish(row_of(lane), head_of(lane), block_, peaks_[lane], totals_[lane],
                    block_ + size_);
    }
  }

 private:
  int64_t row_of(int64_t lane) const {
    return sequence_ * program_.step.tokens + (first_ + lane) / layer_.group;
  }
  int64_t head_of(int64_t lane) const {
    return key_head_ * layer_.group + (first_ + lane) % layer_.group;
  }

  // Spare lanes repeat the last query.
  void start(int64_t first_slot) const {
    std::fill(sums_, peaks_, 0.0F);
    std::fill_n(peaks_, lanes_, std::numeric_limits<float>::lowest());
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      const int64_t own = std::min(lane, count_ - 1);
      const float* query = layer_.query(row_of(own), head_of(own));
      for (int64_t i = 0; i < size_; ++i) queries_[i * lanes_ + lane] = query[i];
      const Slots slots = layer_.visible(row_of(own));
      first_keys_[lane] = static_cast<int32_t>(slots.first - first_slot);
      last_keys_[lane] = static_cast<int32_t>(slots.end - 1 - first_slot);
    }
  }

  void add_block(int64_t slot, int64_t keys) const {
    const ProductKernels& products = *program_.kernels.products;
    const ops::KeyValueCache& cache = layer_.op.cache;
    program_.load(layer_.cached(cache.keys, sequence_, key_head_, slot), keys * size_, block_);
    products.weighted_sums(
        {DType::kF32, queries_, block_, size_, 1, scores_, keys, lanes_, size_, false});
    if (const float cap = layer_.settings.soft_cap; cap != 0) {
      program_.kernels.elements->soft_cap(scores_, keys * lanes_, cap);
    }
    products.fold_softmax({scores_, keys, first_keys_, last_keys_, peaks_, totals_, sums_, size_});
    program_.load(layer_.cached(cache.values, sequence_, key_head_, slot), keys * size_, block_);
    products.weighted_sums(
        {DType::kF32, scores_, block_, 1, size_, sums_, size_, lanes_, keys, true});
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      first_keys_[lane] -= static_cast<int32_t>(keys);
      last_keys_[lane] -= static_cast<int32_t>(keys);
    }
  }

  const AttentionLayer& layer_;
  const Program& program_;
  int64_t sequence_;
  int64_t key_head_;
  int64_t size_;
  int64_t lanes_;
  int64_t first_;
  int64_t count_;
  // These have a last dimension of lanes_, and are described at SoftmaxTile.
  float* queries_;  // [head_dim]
  float* sums_;     // [head_dim]
  float* totals_;
  float* peaks_;
  int32_t* first_keys_;  // counted from the next block's first
  int32_t* last_keys_;
  float* scores_;  // [kBlockKeys]

  float* block_;  // [kBlockKeys][head_dim]: keys or values
};

}  // namespace

void add_tiled_attention(Program& program, const AttentionLayer& layer) {
  const ops::AttentionSettings& settings = layer.settings;
  const int64_t lanes = program.kernels.products->tile_queries;
  const int64_t tiles = ceil_div(program.step.tokens * layer.group, lanes);
  program.require_scratch(QueryTile::scratch_floats(lanes, settings.head_dim));
  const auto run = [=](int64_t first, int64_t end, float* scratch) {
    const int64_t key_heads = layer.settings.key_heads;
    for (int64_t item = first; item < end; ++item) {
      // Later tiles see more keys. They go first, so that the last items of a share are short.
      const int64_t head = item / tiles;
      QueryTile(layer, head / key_heads, head % key_heads, tiles - 1 - item % tiles, scratch).run();
    }
  };
  program.add_stage(text("attend in tiles, {} heads of {}", settings.heads, settings.head_dim),
                    program.step.sequences.batch * settings.key_heads * tiles, run);
}

}  // namespace bitkiln::cpu
