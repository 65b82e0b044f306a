// The decoder's kernels for models of real sizes. Compiling them needs no GPU.

#include <gmock/gmock.h>

#include <deque>

#include <set>

#include "cuda/compiling.hpp"
#include "cuda/ops/executable.hpp"
#include "model/step.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::cuda {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;

// Nothing reads the memory of a step that is only compiled.
template <class T = void>
T* some_address() {
  return reinterpret_cast<T*>(uintptr_t{256});
}

const Reals kSomeVector{some_address(), DType::kBF16};
const ops::RmsNorm kSomeNorm{kSomeVector};

ops::Matrix dense(int64_t inputs, int64_t outputs) {
  return {nullptr, some_address<std::byte>(), inputs, outputs, {}};
}

// Four bits, with a scale for each 128.
ops::Matrix packed(int64_t inputs, int64_t outputs, bool gate_and_up = false, int64_t experts = 0) {
  static std::deque<std::unique_ptr<Backend>> backends;
  Blueprint blueprint = blueprint_of(testing::random_weight({}), kSlotMultiple);
  blueprint.outline.in_features = blueprint.outline.codes.runs[0].columns = inputs;
  blueprint.outline.out_features = blueprint.matrix.channels = outputs;
  blueprint.matrix.segments[0].slots = round_up(inputs, kSlotMultiple);
  backends.push_back(make_backend(blueprint, {.gate_and_up = gate_and_up}));
  return {backends.back().get(), some_address<std::byte>(), inputs, outputs, {}, experts};
}

model::Attention attention(int64_t width, int64_t heads, int64_t key_heads, int64_t head_dim,
                           bool is_packed = true) {
  const auto matrix = [&](int64_t inputs, int64_t outputs) {
    return is_packed ? packed(inputs, outputs) : dense(inputs, outputs);
  };
  model::Attention attention{
      {matrix(width, (heads + 2 * key_heads) * head_dim)}, matrix(heads * head_dim, width), {}, 0};
  attention.settings.heads = heads;
  attention.settings.key_heads = key_heads;
  attention.settings.head_dim = head_dim;
  return attention;
}

model::Mlp mlp(int64_t width, int64_t inner) {
  return {{packed(width, 2 * inner, true)}, packed(inner, width), {}};
}

// `counts` has the number of experts in each stack.
ops::ExpertStacks stacks(int64_t inputs, int64_t outputs, bool gate_and_up,
                         const std::vector<int64_t>& counts) {
  ops::ExpertStacks all{
      {}, counts.size() > 1 ? some_address<int64_t>() : nullptr, 0, inputs, outputs};
  for (const int64_t count : counts) {
    all.stacks.push_back(packed(inputs, outputs, gate_and_up, count));
    all.experts += count;
  }
  return all;
}

model::Mixture mixture(int64_t width, int64_t inner, int64_t experts, int64_t top_k,
                       bool alternates) {
  const model::Experts mlps{{stacks(width, 2 * inner, !alternates, {experts})},
                            stacks(inner, width, false, {experts}),
                            {alternates ? Activation::kClampedSwiglu : Activation::kSilu},
                            alternates};
  return {dense(width, experts), top_k, true, mlps, {}, {}};
}

template <class Mixer, class Mlp>
model::Model two_blocks(int64_t width, int64_t vocabulary, const Mixer& mixer, const Mlp& mlp) {
  const model::Block block{{kSomeNorm, mixer, {}}, {kSomeNorm, mlp, {}}};
  return {.width = width,
          .embedding = some_address(),
          .vocabulary = vocabulary,
          .blocks = {block, block},
          .norm = kSomeNorm,
          .head = dense(width, vocabulary)};
}

model::Model llama() {
  return two_blocks(4096, 128256, attention(4096, 32, 8, 128), mlp(4096, 14336));
}

model::Model qwen3_moe() {
  return two_blocks(2048, 151936, attention(2048, 32, 4, 128), mixture(2048, 768, 128, 8, false));
}

model::Model mixed_qwen3_moe(const std::vector<int64_t>& gate_up_counts = {100, 27, 1},
                             const std::vector<int64_t>& down_counts = {64, 64}) {
  model::Mixture mixed = mixture(2048, 768, 128, 8, false);
  mixed.experts.inputs = {stacks(2048, 2 * 768, true, gate_up_counts)};
  mixed.experts.output = stacks(768, 2048, false, down_counts);
  return two_blocks(2048, 151936, attention(2048, 32, 4, 128), mixed);
}

model::Model gpt_oss() {
  return two_blocks(2880, 201088, attention(2880, 64, 8, 64, false),
                    mixture(2880, 2880, 32, 4, true));
}

model::Model qwen3_5() {
  const model::DeltaRule rule{
      {packed(4096, 12288), dense(4096, 64)},
      packed(4096, 4096),
      {16, 32, 128, 128, 4, kSomeVector, kSomeVector, kSomeVector, kSomeNorm}};
  model::Model hybrid = two_blocks(4096, 248320, rule, mlp(4096, 12288));
  model::Attention gated = attention(4096, 16, 4, 256);
  gated.settings.gated = true;
  gated.inputs = {packed(4096, 10240)};
  hybrid.blocks[1].mixer.body = gated;
  return hybrid;
}

Target target_like(const std::string& arch) { return {usual_devices(arch).front()}; }

std::vector<KernelSource> kernels_for(const model::Model& model, int64_t batch, int64_t tokens,
                                      const Target& target) {
  const ops::Step step = model::outline_step(model, std::array<int64_t, 1>{64}, batch, tokens);
  return kernels_of({&step, 1}, target);
}

std::vector<std::string> labels_for(const model::Model& model, int64_t batch, int64_t tokens) {
  std::vector<std::string> labels;
  for (const KernelSource& source : kernels_for(model, batch, tokens, target_like("sm_90a")))
    labels.push_back(source.label);
  return labels;
}

TEST(DecoderFusion, OneTokenNeedsNoKernelForActivationsOrTheChoiceOfExperts) {
  for (const model::Model& model : {llama(), qwen3_moe(), gpt_oss()}) {
    const std::vector<std::string> labels = labels_for(model, 1, 1);
    EXPECT_THAT(labels, Contains(HasSubstr("norm, activation")));
    EXPECT_THAT(labels, Contains(HasSubstr("residual")));
    for (const char* absent : {"activate", "choose_experts", "route", "place_routes"})
      EXPECT_THAT(labels, Not(Contains(absent)));
  }
}

TEST(DecoderFusion, MixedExpertsGetTheirIdsAndANormalizedInput) {
  for (const model::Model& model :
       {mixed_qwen3_moe(), mixed_qwen3_moe({128}, {64, 64}), mixed_qwen3_moe({64, 64}, {128})}) {
    const std::vector<std::string> labels = labels_for(model, 1, 1);
    EXPECT_THAT(labels, IsSupersetOf({"choose_experts", "place_routes"}));
    EXPECT_THAT(labels, Not(Contains(HasSubstr("residual"))));
  }
}

TEST(DecoderFusion, OnlyALoneStackAppliesTheActivation) {
  EXPECT_THAT(labels_for(mixed_qwen3_moe(), 1, 1), Contains("activate"));
  EXPECT_THAT(labels_for(mixed_qwen3_moe({128}), 1, 1), Not(Contains("activate")));
}

TEST(DecoderFusion, Float16KeepsItsNormsApart) {
  model::Model model = llama();
  model.dtype = DType::kF16;
  EXPECT_THAT(labels_for(model, 1, 1), Not(Contains(HasSubstr("residual"))));
}

TEST(DecoderWarming, CoversAnyBatchAndPrompt) {
  const Target target = target_like("sm_90a");
  for (const model::Model& model :
       {llama(), qwen3_moe(), mixed_qwen3_moe(), gpt_oss(), qwen3_5()}) {
    std::set<std::string> warmed;
    const std::vector<ops::Step> steps = model::outline_steps(model, std::array<int64_t, 1>{64});
    for (const KernelSource& source : kernels_of(steps, target)) warmed.insert(source.text);
    for (const int64_t batch : {1, 2, 3, 16, 17, 40, 255}) {
      for (const int64_t tokens : {1, 2, 7, 20, 33, 128, 300, 1025, 2000, 4096}) {
        if (batch * tokens > 4096) continue;
        for (const KernelSource& source : kernels_for(model, batch, tokens, target))
          EXPECT_TRUE(warmed.contains(source.text))
              << batch << " x " << tokens << ": " << source.label;
      }
    }
  }
}

using DecoderCompiles = testing::Compiles;
INSTANTIATE_TEST_SUITE_P(Kernels, DecoderCompiles, ::testing::Values("sm_80", "sm_90a", "sm_120"));

TEST_P(DecoderCompiles, ForOneTokenManySequencesAndPrompts) {
  const Target target = target_like(GetParam());
  std::vector models{gpt_oss(), qwen3_5()};
  if (target.device.capability == 90) models.insert(models.end(), {llama(), qwen3_moe()});
  for (const model::Model& model : models) {
    for (const auto& [batch, tokens] : {std::pair{1, 1}, {16, 1}, {1, 2048}}) {
      if (batch == 1 || target.device.capability == 90)
        expect_all_clean(kernels_for(model, batch, tokens, target), target.device);
    }
  }
}

TEST_P(DecoderCompiles, ForMixedExperts) {
  const Target target = target_like(GetParam());
  expect_all_clean(kernels_for(mixed_qwen3_moe(), 1, 1, target), target.device);
}

}  // namespace
}  // namespace bitkiln::cuda
