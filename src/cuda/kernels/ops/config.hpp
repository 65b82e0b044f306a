#pragma once

#include "cuda/kernels/linear/config.hpp"

// What the host and the decoder's kernels agree on. backend/step_ops.hpp defines the operations.
namespace bitkiln::cuda {

using Half = unsigned short;  // the bits of a float16 or a bfloat16

struct SequenceArguments {
  i64* tokens;
  int* lengths;
  const int* starts;
  int slots;
  int step_tokens;
};

struct NormWeights {
  const void* weight;  // or null
  float epsilon;
  float offset;
  Real type;
};

struct HalfColumns {
  const Half* data;
  i64 stride;
};

// A thread moves this many 16-bit entries at once.
constexpr int kPieceEntries = 8;

enum class BranchSource : unsigned char { kRows, kEmbedding, kExperts };

constexpr int kWidestStream = 32768;

// Few enough to share an SM with the multiplication that starts behind them.
constexpr int add_and_norm_threads(int width) {
  const int threads = aligned(width / kPieceEntries, kLanes);
  return threads < 256 ? threads : width <= 8192 ? 256 : 1024;
}

struct AddAndNormArguments {
  SequenceArguments sequences;
  float* residual;
  Half* x;
  const Half* branch;
  const Half* router_logits;
  const Half* shared;
  const Half* shared_gate;
  NormWeights branch_norm;
  NormWeights norm;
  float scale;
  int vocabulary;
  bool starts;
  bool renormalizes;
  bool overlaps;
};

constexpr int kActivateThreads = 256;

struct ActivateArguments {
  HalfColumns gate;
  HalfColumns up;
  Half* y;
  ActivationArguments settings;
  int width;
  int step;
  bool overlaps;
};

constexpr int kSumRoutesThreads = 128;

struct SumRoutesArguments {
  const Half* outputs;   // [rows, top_k, width]
  const float* weights;  // [rows, top_k]
  Half* y;
  int top_k;
  int width;
  bool overlaps;
};

constexpr int kMostRankedExperts = 1024;
constexpr int kChooseWarps = 4;

struct ChooseArguments {
  const Half* logits;
  int* ids;
  int rows;
  int top_k;
  bool overlaps;
};

constexpr int kPlaceThreads = 128;

struct PlaceArguments {
  const int* ids;     // [routes]
  const i64* places;  // [stacks, places_stride]
  int* stack_ids;     // [stacks, routes]
  int routes;
  int places_stride;
  bool overlaps;
};

// What an attention kernel is compiled for.
struct HeadShape {
  int head_dim;
  int group;  // query heads for each key head
  int rotary_width;
  bool caps_scores;
  bool gated;

  constexpr int query_stride() const { return gated ? 2 * head_dim : head_dim; }

  // For one token. A thread block takes up to eight heads, the width of a tensor-core operand.
  static constexpr int kWarps = 8;
  constexpr int head_sets() const { return pieces(group, 8); }
  constexpr int set_heads() const { return pieces(group, head_sets()); }
  constexpr int partial_pitch() const { return head_dim + 4; }  // the last four: maximum and sum
  constexpr int token_shared_bytes() const { return kWarps * set_heads() * partial_pitch() * 4; }

  // For a prompt. Each warp has a quarter of each tile of queries.
  static constexpr int kPromptWarps = 4;
  static constexpr int kTileQueries = 64;
  static constexpr int kBlockKeys = 64;
  constexpr int query_tiles() const { return head_dim <= 128 ? 2 : 1; }
  constexpr int block_queries() const { return query_tiles() * kTileQueries; }
  // For ldmatrix, the padding keeps eight rows in different banks.
  constexpr int padded_row_bytes() const { return 2 * aligned(head_dim, 16) + 16; }
  constexpr int lines() const { return pieces(2 * head_dim, kLineBytes); }
  constexpr int prompt_shared_bytes(bool wgmma) const {
    return wgmma ? (block_queries() + 4 * kBlockKeys) * lines() * kLineBytes
                 : (block_queries() + 2 * kBlockKeys) * padded_row_bytes();
  }
};

constexpr int kWidestHead = 256;
constexpr int kAppendWarps = 8;

struct AttentionArguments {
  SequenceArguments sequences;
  HalfColumns queries;
  HalfColumns keys;
  HalfColumns values;
  Half* key_cache;
  Half* value_cache;
  Half* y;
  Half* rotated_queries;  // for a prompt: [rows, heads, head_dim]
  float* partials;        // for one token: [thread blocks, set_heads(), partial_pitch()]
  u32* arrivals;          // for one token: a counter for each row of the grid, which rests at 0
  const float* rotary;
  i64 rotary_batch_stride;
  const void* sinks;  // or null
  NormWeights query_norm;
  NormWeights key_norm;
  int rotary_slots;
  int key_heads;
  int capacity;
  int window;
  float scale;
  float soft_cap;
  Real sink_type;
  bool overlaps;
};

struct DeltaRuleShape {
  int key_dim;
  int value_dim;
  int taps;
  int chunk;  // tokens that are prepared at once

  // A thread has four columns of the state, and this many threads share their rows.
  static constexpr int kKeyLanes = 8;
  constexpr int threads() const { return value_dim / 4 * kKeyLanes; }
  constexpr int channels() const { return 2 * key_dim + value_dim; }
};

struct DeltaRuleArguments {
  SequenceArguments sequences;
  HalfColumns qkv;
  HalfColumns z;
  HalfColumns b;
  HalfColumns a;
  Half* history;
  float* state;
  Half* y;
  const void* convolution;
  const void* a_log;
  const void* dt_bias;
  NormWeights norm;
  int key_heads;
  int value_heads;
  Real convolution_type;
  Real a_log_type;
  Real dt_bias_type;
  bool overlaps;
};

constexpr int kAdvanceThreads = 128;

struct AdvanceArguments {
  SequenceArguments sequences;
  int batch;
  bool overlaps;
};

// The sampler skips each *chunk* of this many scores whose largest is too small to matter.
constexpr int kChunkScores = 256;
constexpr int kScoreWarps = 4;
constexpr int kSampleThreads = 1024;
constexpr int kLargestVocabulary = 1 << 21;

struct ScoreArguments {
  const Half* logits;  // or null if the scores are there already
  float* scores;
  u64* maxima;  // [batch, chunks]: see ranked_first()
  int vocabulary;
  float scale;
  float cap;
  bool overlaps;
};

struct SampleArguments {
  SequenceArguments sequences;
  const float* scores;
  const u64* maxima;
  const float* noise;
  int* finished;
  const i64* end_tokens;
  i64 pad_token;
  int end_token_count;
  int vocabulary;
  int top_k;
  float temperature;
  float top_p;
  float min_p;
};

}  // namespace bitkiln::cuda
