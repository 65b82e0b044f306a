#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "backend/activation.hpp"
#include "backend/backend.hpp"
#include "backend/transform_calls.hpp"

// One step of a decoder as a list of operations, which the model writes and a backend runs.
//
// A step gives each of `batch` sequences `tokens` more tokens. Its arrays have a row for each, in
// the order [batch, tokens]. A token's *slot* is its index in its sequence, padding included.
// Untyped arrays hold the step's dtype. All arrays start on 16 bytes, and all sums are fp32.
namespace bitkiln::ops {

// A linear layer, or a stack of equal ones.
struct Matrix {
  const Backend* backend = nullptr;  // null for a dense [outputs, inputs] array
  const std::byte* weights = nullptr;
  int64_t inputs = 0;
  int64_t outputs = 0;
  Reals bias;           // [experts, outputs] or [outputs], or absent
  int64_t experts = 0;  // 0 for a single layer
  int64_t expert_stride = 0;
};

// One projection of a layer's experts, with a stack for each format. Each expert is in one stack.
struct ExpertStacks {
  std::vector<Matrix> stacks;
  // [stacks, experts + 1]: each expert's place in each stack, or -1. The last column is not read.
  // Null for a lone stack, which has the experts in their order.
  const int64_t* places = nullptr;
  int64_t experts = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;

  int64_t places_stride() const { return experts + 1; }
};

// x / sqrt(mean(x²) + epsilon) · (offset + weight). Absent if the weight is.
struct RmsNorm {
  Reals weight;
  float epsilon = 0;
  float offset = 0;

  explicit operator bool() const { return static_cast<bool>(weight); }
};

// Some columns of an array.
struct Columns {
  const void* data = nullptr;
  int64_t stride = 0;  // elements from one row to the next
};

// A row's experts are those of its `top_k` largest logits, in descending order. Of equal logits
// the first ranks higher. Their weights are a softmax over those, or else over all the logits.
struct Router {
  const void* logits = nullptr;  // [rows, experts]
  int64_t experts = 0;
  int64_t top_k = 0;
  bool renormalizes = false;
};

// y = x · matrixᵀ + bias.
struct Multiply {
  Matrix matrix;
  Columns x;
  void* y = nullptr;  // [rows, outputs]
  int64_t rows = 0;   // of y

  // For a stack: row r of y is row r / routes_per_row of x through expert ids[r].
  const int32_t* ids = nullptr;
  int64_t routes_per_row = 1;

  Call call(DType dtype, Routing& routing) const {
    routing = {ids, DType::kI32, routes_per_row, matrix.experts, matrix.expert_stride};
    return {.packed = matrix.weights,
            .dtype = dtype,
            .rows = rows,
            .x = x.data,
            .x_stride = x.stride,
            .y = y,
            .bias = matrix.bias.data,
            .bias_dtype = matrix.bias.dtype,
            .routing = ids != nullptr ? &routing : nullptr};
  }
};

// As a Multiply by a stack, for experts that differ in format.
struct MultiplyMixed {
  ExpertStacks matrix;
  Columns x;
  void* y = nullptr;
  int64_t rows = 0;
  const int32_t* ids = nullptr;
  int64_t routes_per_row = 1;
};

// Gives each row the row of a packed matrix that its token names, or NaN if there is none.
struct Embed {
  Matrix matrix;
  void* y = nullptr;  // [rows, inputs]
};

// Updates the residual stream and normalizes it for the next multiplications:
//
//   residual = (residual, unless this starts it) + scale · branch_norm(branch)
//   x = norm(residual)
//
// Only multiplications read x.
struct AddAndNorm {
  float* residual = nullptr;  // [rows, width]
  void* x = nullptr;          // [rows, width]
  int64_t width = 0;
  bool starts = false;
  float scale = 1;
  RmsNorm branch_norm;  // or absent
  RmsNorm norm;

  // The branch is [rows, width], unless one of the next two applies.
  const void* branch = nullptr;
  // If positive, `branch` is [vocabulary, width], and a row takes that of its token. A token
  // outside the vocabulary gives NaN.
  int64_t vocabulary = 0;
  // If present, `branch` is [rows, top_k, width], and a row takes the weighted sum of its experts,
  // plus sigmoid(shared_gate) · shared if there is a shared expert.
  Router router;
  const void* shared = nullptr;       // [rows, width]
  const void* shared_gate = nullptr;  // [rows], or null for a factor of 1
};

struct GatedActivation {
  Activation kind = Activation::kSilu;
  float alpha = 0;
  float limit = 0;
};

// y[r, c] = activation(gate[r, c · step], up[r, c · step]). Nothing else reads gate and up.
struct Activate {
  GatedActivation activation;
  Columns gate;
  Columns up;
  int64_t step = 1;   // 2 if gate and up alternate in one array
  void* y = nullptr;  // [rows, width]
  int64_t rows = 0;
  int64_t width = 0;
};

struct ChooseExperts {
  Router router;
  int32_t* ids = nullptr;  // [rows, top_k]
};

struct AttentionSettings {
  int64_t heads = 0;
  int64_t key_heads = 0;  // query head h uses key head h / (heads / key_heads)
  int64_t head_dim = 0;
  float scale = 1;
  int64_t window = 0;  // a query sees this many keys, its own included; 0 for all
  float soft_cap = 0;  // scores become soft_cap · tanh(score / soft_cap), unless it is 0
  Reals sinks;         // [heads]: one more score in each softmax, without a value; or absent
  RmsNorm query_norm;  // of each head, before the rotation; or absent
  RmsNorm key_norm;
  // Each query head is followed by as many gates, whose sigmoids multiply its output.
  bool gated = false;
};

// [1 or batch, slots, width]: width / 2 cosines, then as many sines. They rotate a head's entries
// i and i + width / 2, and leave those from `width` on. Absent if the width is 0.
struct RotaryTable {
  const float* data = nullptr;
  int64_t width = 0;
  int64_t slots = 0;
  int64_t batch_stride = 0;
};

// Slot s is kept at s % capacity, so a layer with a window needs only window + tokens - 1 places.
struct KeyValueCache {
  void* keys = nullptr;  // [batch, key_heads, capacity, head_dim]
  void* values = nullptr;
  int64_t capacity = 0;  // a multiple of kCacheGrain
};

constexpr int64_t kCacheGrain = 64;

// Appends the rows' keys and values to the cache, and attends causally. Padding is never attended
// to, and gives zeros.
struct Attend {
  AttentionSettings settings;
  Columns queries;
  Columns keys;
  Columns values;
  RotaryTable rotary;
  KeyValueCache cache;
  void* y = nullptr;  // [rows, heads · head_dim]
};

struct DeltaRuleSettings {
  int64_t key_heads = 0;
  int64_t value_heads = 0;  // value head h uses key head h / (value_heads / key_heads)
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;
  Reals convolution;  // [channels of q, k and v, taps]; the last tap meets the current token
  Reals a_log;        // [value_heads]
  Reals dt_bias;      // [value_heads]
  RmsNorm norm;       // of each head's output
};

struct DeltaRuleCache {
  // [batch, value_heads, taps - 1, 2 · key_dim + value_dim]: the latest q, k and v before the
  // convolution, oldest first. Value heads that share q and k each have a copy.
  void* history = nullptr;
  float* state = nullptr;  // [batch, value_heads, key_dim, value_dim]
};

// The gated delta rule. For each token and value head, with S its state:
//
//   q, k, v = silu(convolution(qkv));  q and k are divided by sqrt(their sum of squares + 1e-6)
//   S *= exp(-exp(a_log) · softplus(a + dt_bias));  S += k ⊗ sigmoid(b) · (v - k · S)
//   y = norm(q · S / sqrt(key_dim)) · silu(z)
//
// Padding counts as zeros in qkv.
struct DeltaRule {
  DeltaRuleSettings settings;
  Columns qkv;
  Columns z;
  Columns b;
  Columns a;
  DeltaRuleCache cache;
  void* y = nullptr;  // [rows, value_heads · value_dim]
};

// Adds the step's tokens to each sequence's length.
struct Advance {};

// scores = cap · tanh(logits · scale / cap), or logits · scale if the cap is 0.
struct Score {
  const void* logits = nullptr;  // [batch, vocabulary]
  float* scores = nullptr;       // the same
  int64_t vocabulary = 0;
  float scale = 1;
  float cap = 0;
};

// Without noise, the choice is the first of the largest scores, where a NaN is largest. With it,
// the scores are divided by the temperature and filtered in this order:
//
//   top_k   keeps those that are at least the k-th largest
//   top_p   keeps a token while the tokens that rank above it have less than this share of the
//           probability of those kept so far; of equal scores the last ranks higher
//   min_p   keeps those whose probability is at least this times the largest
//
// The choice is then the token with the largest probability / noise. That is a fair draw if the
// noise is exponential, as in torch.multinomial. If the largest score is not finite, it is -1.
struct Sampler {
  const float* noise = nullptr;  // [batch, vocabulary]
  float temperature = 1;
  int64_t top_k = 0;  // 0 for all
  float top_p = 1;
  float min_p = 0;

  // A finished sequence gets the pad token, and one that gets an end token is then finished.
  int32_t* finished = nullptr;  // [batch], or null
  const int64_t* end_tokens = nullptr;
  int64_t end_token_count = 0;
  int64_t pad_token = 0;
};

// Writes each sequence's next token, at the slot that its length names.
struct Sample {
  const float* scores = nullptr;  // [batch, vocabulary]
  int64_t vocabulary = 0;
  Sampler sampler;
};

using Op = std::variant<Multiply, AddAndNorm, Activate, ChooseExperts, Attend, DeltaRule, Advance,
                        Score, Sample, Embed, MultiplyMixed>;

// The host need not know the lengths, so a step that runs past the end of an array gives wrong
// numbers but stays inside the array.
struct Sequences {
  int64_t batch = 0;
  int64_t* tokens = nullptr;  // [batch, slots]
  int64_t slots = 0;
  int32_t* lengths = nullptr;       // [batch]: the slots that the caches have seen
  const int32_t* starts = nullptr;  // [batch]: the slots before this one are padding
};

struct Step {
  DType dtype = DType::kBF16;
  Sequences sequences;
  int64_t tokens = 0;
  std::vector<Op> ops;

  int64_t rows() const { return sequences.batch * tokens; }
};

// Gives uninitialised memory on the step's device, aligned to 256 bytes, that outlives the step.
using Allocate = std::function<std::byte*(int64_t bytes)>;

// A Step that a backend has made ready. It may run any number of times, on one thread at a time.
class Executable {
 public:
  virtual ~Executable() = default;

  // A CPU uses the threads. A GPU queues its work on the stream, and does not wait.
  virtual void run(const Threads& threads, void* stream) = 0;

  // For people: a line for each kernel or parallel stage.
  virtual std::string describe() const = 0;
};

}  // namespace bitkiln::ops
