#include "model/description.hpp"
#include "model/field.hpp"

namespace bitkiln::model {
namespace {

ops::RotaryTable read_rotary(const Field& field, int64_t batch) {
  const float* data = field.array<float>(DType::kF32, {kAny, kAny, kAny});
  const Shape shape = field.shape();
  if ((shape[0] != 1 && shape[0] != batch) || shape[2] % 2 != 0)
    field.refuse(text("is {}, but must be [1 or {}, slots, even]", describe(shape), batch));
  return {data, shape[2], shape[1], shape[0] == 1 ? 0 : shape[1] * shape[2]};
}

ops::KeyValueCache read_cache(const Field& field, const Attention& attention, const Model& model,
                              const State& state) {
  const ops::AttentionSettings& settings = attention.settings;
  if (attention.rotary && (*attention.rotary >= state.rotary.size() ||
                           state.rotary[*attention.rotary].width > settings.head_dim)) {
    field.refuse(text("needs rotary table {}, of at most {} entries for each slot",
                      *attention.rotary, settings.head_dim));
  }
  void* keys = field["keys"].array(
      model.dtype, {state.sequences.batch, settings.key_heads, kAny, settings.head_dim});
  const Shape shape = field["keys"].shape();
  if (shape[2] % ops::kCacheGrain != 0)
    field.refuse(text("holds {} slots, not a multiple of {}", shape[2], ops::kCacheGrain));
  return {keys, field["values"].array(model.dtype, shape), shape[2]};
}

ops::DeltaRuleCache read_cache(const Field& field, const DeltaRule& rule, const Model& model,
                               const State& state) {
  const ops::DeltaRuleSettings& settings = rule.settings;
  const int64_t batch = state.sequences.batch;
  return {field["history"].array(model.dtype, {batch, settings.value_heads, settings.taps - 1,
                                               2 * settings.key_dim + settings.value_dim}),
          field["state"].array<float>(
              DType::kF32, {batch, settings.value_heads, settings.key_dim, settings.value_dim})};
}

ops::Sampler read_sampler(const Field& field, int64_t batch, int64_t vocabulary) {
  ops::Sampler sampler;
  if (field["noise"]) sampler.noise = field["noise"].array<float>(DType::kF32, {batch, vocabulary});
  sampler.temperature = field["temperature"].as<float>();
  sampler.top_k = std::clamp<int64_t>(field["top_k"].as<int64_t>(), 0, vocabulary);
  sampler.top_p = field["top_p"].as<float>();
  sampler.min_p = field["min_p"].as<float>();
  if (!(sampler.temperature > 0)) field["temperature"].refuse("must be positive");
  if (field["finished"]) sampler.finished = field["finished"].array<int32_t>(DType::kI32, {batch});
  if (field["end_tokens"]) {
    sampler.end_tokens = field["end_tokens"].array<int64_t>(DType::kI64, {kAny});
    sampler.end_token_count = field["end_tokens"].shape()[0];
  }
  sampler.pad_token = field["pad_token"].as<int64_t>();
  return sampler;
}

}  // namespace

State read_state(std::string_view json, const Model& model) {
  const auto document = nlohmann::json::parse(json);
  const Field field(document, "state");
  State state;
  ops::Sequences& sequences = state.sequences;
  sequences.tokens = field["tokens"].array<int64_t>(DType::kI64, {kAny, kAny});
  sequences.batch = field["tokens"].shape()[0];
  sequences.slots = field["tokens"].shape()[1];
  sequences.lengths = field["lengths"].array<int32_t>(DType::kI32, {sequences.batch});
  sequences.starts = field["starts"].array<int32_t>(DType::kI32, {sequences.batch});
  for (const Field& table : field["rotary"].items())
    state.rotary.push_back(read_rotary(table, sequences.batch));
  const std::vector<Field> caches = field["caches"].items();
  if (caches.size() != model.blocks.size())
    field.refuse(text("has {} caches for {} blocks", caches.size(), model.blocks.size()));
  for (size_t i = 0; i < caches.size(); ++i) {
    std::visit(
        [&](const auto& body) {
          state.caches.emplace_back(read_cache(caches[i], body, model, state));
        },
        model.blocks[i].mixer.body);
  }
  return state;
}

Request read_request(std::string_view json, const Model& model, const State& state) {
  const auto document = nlohmann::json::parse(json);
  const Field field(document, "step");
  const int64_t batch = state.sequences.batch;
  Request request;
  request.tokens = field["tokens"].at_least(0);
  if (batch * request.tokens > kMaxFeatures)
    field.refuse(text("has {} x {} tokens; the limit is {}", batch, request.tokens, kMaxFeatures));
  if (field["embeddings"])
    request.embeddings =
        field["embeddings"].array(model.dtype, {batch, request.tokens, model.width});
  if (field["scores"])
    request.scores = field["scores"].array<float>(DType::kF32, {batch, model.head.outputs});
  if (field["sampler"]) {
    if (request.scores == nullptr) field.refuse("has a sampler, but no scores");
    request.sampler = read_sampler(field["sampler"], batch, model.head.outputs);
  }
  return request;
}

}  // namespace bitkiln::model
