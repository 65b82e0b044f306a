#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>

#include "cpu/ops/operations.hpp"

namespace bitkiln::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

int64_t first_largest(const ElementKernels& kernels, std::span<const float> values) {
  const int64_t count = std::ssize(values);
  return kernels.find(values.data(), count, kernels.largest(values.data(), count));
}

float kth_largest(std::span<const float> scores, int64_t k, float* scratch) {
  // Few scores enter a small heap, so it costs about one comparison for each.
  constexpr int64_t kLargestHeap = 256;
  if (k <= kLargestHeap) {
    std::partial_sort_copy(scores.begin(), scores.end(), scratch, scratch + k, std::greater());
  } else {
    std::ranges::copy(scores, scratch);
    std::nth_element(scratch, scratch + k - 1, scratch + scores.size(), std::greater());
  }
  return scratch[k - 1];
}

// The filters keep a prefix of the tokens' ranking, so nothing needs sorting. If the token with the
// best odds is too far down for top_p, so are all below it, and the best of the rest is tried.
int64_t draw(const ElementKernels& kernels, const ops::Sampler& sampler,
             std::span<const float> raw_scores, const float* noise, float* scratch) {
  const int64_t count = std::ssize(raw_scores);
  const std::span scores(scratch, count);
  const std::span weights(scratch + count, count);
  const std::span odds(scratch + 2 * count, count);
  std::ranges::transform(raw_scores, scores.begin(),
                         [&](float score) { return score / sampler.temperature; });
  const float peak = kernels.largest(scores.data(), count);
  if (!std::isfinite(peak)) return -1;

  const bool has_top_k = sampler.top_k > 0 && sampler.top_k < count;
  const float least = has_top_k ? kth_largest(scores, sampler.top_k, odds.data()) : -kInfinity;
  std::ranges::transform(scores, weights.begin(),
                         [&](float score) { return score >= least ? score : -kInfinity; });
  kernels.exponentiate(weights.data(), count, peak);
  const float min_p = std::min(sampler.min_p, 1.0F);
  for (int64_t i = 0; i < count; ++i) {
    odds[i] = weights[i] > 0 && weights[i] >= min_p ? weights[i] / noise[i] : -kInfinity;
  }
  if (sampler.top_p >= 1) return first_largest(kernels, odds);

  const double limit = sampler.top_p * std::reduce(weights.begin(), weights.end(), 0.0);
  while (true) {
    const int64_t token = first_largest(kernels, odds);
    if (odds[token] == -kInfinity) return first_largest(kernels, scores);
    double above = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (odds[i] == -kInfinity) continue;
      if (scores[i] > scores[token] || (scores[i] == scores[token] && i > token)) {
        above += weights[i];
      } else {
        odds[i] = -kInfinity;
      }
    }
    if (above == 0 || above < limit) return token;
  }
}

int64_t next_token(const Program& program, const ops::Sample& op, int64_t sequence,
                   float* scratch) {
  const ElementKernels& kernels = *program.kernels.elements;
  const ops::Sampler& sampler = op.sampler;
  if (sampler.finished != nullptr && sampler.finished[sequence] != 0) return sampler.pad_token;
  const int64_t first = sequence * op.vocabulary;
  const std::span scores(op.scores + first, op.vocabulary);
  const int64_t token = sampler.noise != nullptr
                            ? draw(kernels, sampler, scores, sampler.noise + first, scratch)
                            : first_largest(kernels, scores);
  const std::span end_tokens(sampler.end_tokens, sampler.end_token_count);
  if (sampler.finished != nullptr && std::ranges::count(end_tokens, token) != 0) {
    sampler.finished[sequence] = 1;
  }
  return token;
}

}  // namespace

void add(Program& program, const ops::Sample& op) {
  if (op.sampler.noise != nullptr) program.require_scratch(3 * op.vocabulary);
  const auto run = [&program, &op](int64_t sequence, float* scratch) {
    const ops::Sequences& sequences = program.step.sequences;
    const int64_t token = next_token(program, op, sequence, scratch);
    const int64_t slot = sequences.lengths[sequence];
    if (slot >= 0 && slot < sequences.slots) {
      sequences.tokens[sequence * sequences.slots + slot] = token;
    }
  };
  program.add_rows("sample", program.step.sequences.batch, op.vocabulary, run);
}

}  // namespace bitkiln::cpu
