#include "formats/writers/module_writer.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "formats/shuffle.hpp"
#include "formats/writers/fingerprint.hpp"
#include "formats/writers/gptq.hpp"

// The files in readers/ describe the layouts.
namespace bitkiln {
namespace {

int64_t largest_group(const Weight& weight) {
  std::vector<int64_t> sizes(weight.groups);
  for (int64_t c = 0; c < weight.group_of.size(); ++c) ++sizes[weight.group_of.data<int32_t>()[c]];
  return std::ranges::max(sizes);
}

bool has_act_order(const Weight& weight) {
  return weight.group_of != consecutive_groups(weight.codes.columns(), largest_group(weight));
}

// uint8 [rows, N] as int32 [rows, N/8].
Tensor awq_words(const Tensor& fields, const Threads& threads) {
  constexpr std::array<int, 8> kOutputOfNibble{0, 2, 4, 6, 1, 3, 5, 7};
  Tensor shuffled = Tensor::zeros(DType::kU8, fields.shape());
  for (int64_t i = 0, count = fields.size(); i < count; ++i) {
    shuffled.mutable_data()[i] = fields.data()[i / 8 * 8 + kOutputOfNibble[i % 8]];
  }
  const Tensor words = packed_fields(shuffled, 4, threads);
  return words.reinterpret(DType::kI32, words.shape());
}

TensorMap awq_tensors(const Weight& weight, const Threads& threads) {
  const TensorMap gptq = gptq_tensors(weight, "gptq_v2", threads);
  const int64_t channels = weight.out_features;
  if (weight.codes.runs.front().bits != 4 || channels % 8 != 0) return {};
  const Tensor codes = unpacked_fields(weight.codes.words, 4, weight.in_features, threads);
  const Tensor zero_words = word_rows(gptq.at("qzeros"), 4 * channels, threads);
  return {{"qweight", awq_words(transposed(codes, threads), threads)},
          {"qzeros", awq_words(unpacked_fields(zero_words, 4, channels, threads), threads)},
          {"scales", gptq.at("scales")}};
}

TensorMap packed_integer_tensors(const Weight& weight, const Settings& settings,
                                 const Threads& threads) {
  // Releases of compressed-tensors disagree on widths that do not divide a word.
  if (32 % settings.bits != 0) return {};
  const TensorMap gptq = gptq_tensors(weight, "gptq_v2", threads);
  const Tensor& words = weight.codes.words;
  const std::vector<int64_t> shape{weight.out_features, weight.in_features};
  TensorMap tensors{{"weight_packed", words.reinterpret(DType::kI32, words.shape())},
                    {"weight_scale", weight.scale.values},
                    {"weight_shape", Tensor::of(DType::kI64, shape)}};
  if (settings.symmetric == false) {
    tensors["weight_zero_point"] = transposed(gptq.at("qzeros"), threads);
  }
  if (has_act_order(weight)) tensors["weight_g_idx"] = weight.group_of;
  return tensors;
}

TensorMap float8_tensors(const Weight& weight, const Settings& settings) {
  const Codes& codes = weight.codes;
  if (codes.runs.front().bits != 8 || codes.columns() % 4 != 0) return {};
  const bool has_blocks = settings.block_channels != 0;
  const bool is_compressed_tensors = settings.method == "compressed-tensors";
  // Other libraries read "fp8" without blocks as one scale for the whole layer.
  int64_t block = settings.strategy == "channel" ? 1 : codes.channels;
  if (has_blocks) block = settings.block_channels;
  Tensor scales = Tensor::zeros(DType::kF32, {ceil_div(codes.channels, block), weight.groups});
  for (int64_t i = 0, count = scales.size(); i < count; ++i) {
    scales.mutable_data<float>()[i] = weight.scale.at(i / weight.groups * block, i % weight.groups);
  }
  if (!has_blocks && scales.size() == 1) scales = scales.reinterpret(DType::kF32, {1});
  const Shape shape{codes.channels, codes.columns()};
  return {{"weight", codes.words.reinterpret(minifloat_type(codes.element), shape)},
          {has_blocks && !is_compressed_tensors ? "weight_scale_inv" : "weight_scale", scales}};
}

TensorMap tensors_for(const Weight& weight, const Settings& settings, const Threads& threads) {
  if (settings.method == "gptq") return gptq_tensors(weight, settings.format, threads);
  if (settings.method == "awq" && settings.format == "gemm") return awq_tensors(weight, threads);
  if (settings.method == "compressed-tensors" && !settings.float_codes) {
    return packed_integer_tensors(weight, settings, threads);
  }
  if (settings.float_codes || settings.format == "fp8") return float8_tensors(weight, settings);
  return {};
}

}  // namespace

std::optional<TensorMap> write_module(const Weight& weight, const Config& config,
                                      std::string_view module, const Threads& threads) {
  // The reader is the one judge of what a config allows, so the writers check little themselves.
  try {
    Weight plain = weight;
    if (!permutes_inputs(weight)) plain.before.permutation = {};
    TensorMap tensors = tensors_for(plain, config.settings(module), threads);
    tensors.erase("bias");
    if (tensors.empty()) return std::nullopt;
    const Weight again = read_weight(tensors, config, module, threads);
    if (fingerprint(again) != fingerprint(weight)) return std::nullopt;
    return tensors;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Json integer_scheme_of(const Weight& weight) {
  const Codes& codes = weight.codes;
  if (codes.element != Element::kInteger || codes.runs.size() != 1 || weight.offset) return {};
  Weight collapsed = weight;
  collapse_uniform_zero_points(collapsed);
  const CodeRun& run = collapsed.codes.runs.front();
  Json scheme = Json::object();
  scheme.add("bits", Json::number(run.bits));
  scheme.add("group_size", Json::number(weight.groups == 1 ? -1 : largest_group(weight)));
  scheme.add("sym", Json::boolean(!collapsed.zero_points && run.zero_point == 1 << (run.bits - 1)));
  scheme.add("desc_act", Json::boolean(has_act_order(weight)));
  return scheme;
}

}  // namespace bitkiln
