#include "base/error.hpp"
#include "cuda/ops/launcher.hpp"

namespace bitkiln::cuda {
namespace {

int chunks_of(int64_t vocabulary) {
  if (vocabulary > kLargestVocabulary)
    fail("on a GPU the decoder takes {} tokens, not {}", kLargestVocabulary, vocabulary);
  return pieces(static_cast<int>(vocabulary), kChunkScores);
}

u64* maxima_in(Launcher& launcher, int chunks) {
  return launcher.scratch.maxima.take<u64>(launcher.step.sequences.batch * chunks);
}

}  // namespace

void launch(Launcher& launcher, const ops::Score& op) {
  const int chunks = chunks_of(op.vocabulary);
  const ScoreArguments arguments{static_cast<const Half*>(op.logits),
                                 op.scores,
                                 maxima_in(launcher, chunks),
                                 static_cast<int>(op.vocabulary),
                                 op.scale,
                                 op.cap,
                                 launcher.target.overlaps};
  launcher.launch("score", "",
                  {static_cast<int>(launcher.step.sequences.batch), pieces(chunks, kScoreWarps),
                   kScoreWarps * kLanes},
                  &arguments);
}

void launch(Launcher& launcher, const ops::Sample& op, bool follows_score) {
  // Without logits, the scores are only read.
  if (!follows_score)
    launch(launcher, ops::Score{nullptr, const_cast<float*>(op.scores), op.vocabulary});
  const int chunks = chunks_of(op.vocabulary);
  const ops::Sampler& sampler = op.sampler;
  const SampleArguments arguments{launcher.sequences(),
                                  op.scores,
                                  maxima_in(launcher, chunks),
                                  sampler.noise,
                                  sampler.finished,
                                  reinterpret_cast<const i64*>(sampler.end_tokens),
                                  sampler.pad_token,
                                  static_cast<int>(sampler.end_token_count),
                                  static_cast<int>(op.vocabulary),
                                  static_cast<int>(sampler.top_k),
                                  sampler.temperature,
                                  sampler.top_p,
                                  sampler.min_p};
  launcher.launch("sample", "",
                  {.blocks_x = static_cast<int>(launcher.step.sequences.batch),
                   .threads = kSampleThreads,
                   .shared_bytes = 4 * aligned(chunks, kSampleThreads)},
                  &arguments);
}

}  // namespace bitkiln::cuda
