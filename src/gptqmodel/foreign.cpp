#include "gptqmodel/foreign.hpp"

#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/linear/backend.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int64_t kAlignment = 256;

Blueprint blueprint_for(const ForeignProduct& product) {
  const RecordFormat& record = product.format.record;
  const int64_t columns = product.matrix.columns;
  const int64_t channels = product.matrix.channels;
  const int64_t slots = round_up(columns, kBlockSlots);
  Blueprint blueprint;
  Weight& outline = blueprint.outline;
  outline.in_features = columns;
  outline.out_features = channels;
  outline.codes = {record.element, channels, {{columns, record.bits, record.zero_point}}, {}};
  blueprint.matrix = {record.element,
                      channels,
                      {{slots, record.bits, record.unit, record.zero_point}},
                      record.scales,
                      record.has_zero_points,
                      record.rounds_to_int8};
  const auto add = [&](auto& table, int64_t entries) {
    table.offset = blueprint.matrix_offset;
    blueprint.matrix_offset += round_up(4 * entries, kAlignment);
  };
  if (product.sources != nullptr) add(blueprint.source_of_slot, slots);
  if (product.channel_factors.data != nullptr) add(blueprint.channel_factors, channels);
  if (product.input_scales.data != nullptr) {
    add(blueprint.input_scales, columns);
    add(blueprint.output_scales, channels);
    outline.before.scales = Tensor::outline(DType::kF32, {columns});
    outline.before.hadamard = {ForeignProduct::kHadamardBlock};
    outline.after = {{ForeignProduct::kHadamardBlock}, Tensor::outline(DType::kF32, {channels})};
  }
  return blueprint;
}

int64_t code_bytes(const ForeignProduct& product) {
  return int64_t{product.matrix.blocks()} * product.matrix.strips() *
         product.format.record.code_bytes();
}

// `parts` places of a range, from each of which `blocks` / `parts` thread blocks send for a piece.
Lookahead lookahead_over(const void* start, int64_t bytes, int parts, int blocks) {
  constexpr int64_t kMostBytes = 4 << 20;  // about what DRAM delivers while a small kernel runs
  blocks = std::min(blocks, 128) / parts * parts;
  if (blocks == 0 || reinterpret_cast<uintptr_t>(start) % 16 != 0) return {};
  const auto piece = static_cast<int>(std::min(bytes, kMostBytes) / blocks / 16 * 16);
  return {static_cast<const char*>(start), bytes / parts / 16 * 16, parts, piece > 0 ? blocks : 0,
          piece};
}

struct Layer {
  ForeignStage stage;
  std::unique_ptr<Backend> backend;

  explicit Layer(const ForeignProduct& product)
      : stage(product), backend(make_backend(stage.blueprint(), stage.matrix())) {}
};

// One for each format and size, whatever the addresses.
const Layer& layer_for(const ForeignProduct& product) {
  using Key = std::array<u64, 6>;
  static std::mutex mutex;
  static auto& layers = *new std::map<Key, Layer>;
  const Key key{product.format.key(),
                static_cast<u64>(product.matrix.columns),
                static_cast<u64>(product.matrix.channels),
                product.sources != nullptr,
                product.channel_factors.data != nullptr,
                product.input_scales.data != nullptr};
  const std::scoped_lock lock(mutex);
  return layers.try_emplace(key, product).first->second;
}

}  // namespace

ForeignStage::ForeignStage(const ForeignProduct& product)
    : blueprint_(blueprint_for(product)),
      matrix_(blueprint_.matrix, product.format.record),
      bias_offset_(blueprint_.matrix_offset + round_up(matrix_.bytes(), kAlignment)),
      codes_offset_(bias_offset_ + round_up(4 * blueprint_.out_features(), kAlignment)),
      bytes_(codes_offset_ +
             (product.format.order == CodeOrder::kRecords ? 0 : code_bytes(product))) {}

void ForeignStage::fill(const ForeignProduct& product, std::byte* memory, const Context& context,
                        bool overlaps, Call& call) const {
  const ForeignMatrix& matrix = product.matrix;
  const bool in_records = product.format.order == CodeOrder::kRecords;
  const auto at = [&]<class T>(const SideTable<T>& table) {
    return const_cast<T*>(table.in(memory));
  };
  const auto widening = [](const ForeignTable& from, float* to, int count, float factor = 1) {
    return Widening{from, to, from.data == nullptr ? 0 : count, factor};
  };
  auto* tables = reinterpret_cast<char*>(memory + blueprint_.matrix_offset);
  auto* bias = reinterpret_cast<float*>(memory + bias_offset_);
  call.packed = memory;
  call.codes =
      in_records ? reinterpret_cast<const std::byte*>(matrix.words) : memory + codes_offset_;
  call.bias = product.bias.data == nullptr ? nullptr : bias;
  call.bias_dtype = DType::kF32;
  // A multiplication waits for tables that lie apart, but nothing waits for side tables.
  call.weights_settled = blueprint_.matrix_offset == 0;

  if (!in_records) {
    const ArrangeCodes job{matrix, nullptr, reinterpret_cast<char*>(memory + codes_offset_)};
    run_job<ArrangeCodes>(product.format, {job, {}, {}, overlaps}, context);
  }
  const ArrangeTables job{
      matrix,
      tables,
      reinterpret_cast<float*>(tables + matrix_.normalizers_offset()),
      {widening(product.bias, bias, matrix.channels),
       widening(product.channel_factors, at(blueprint_.channel_factors), matrix.channels,
                product.channel_gain),
       widening(product.input_scales, at(blueprint_.input_scales), matrix.columns),
       widening(product.output_scales, at(blueprint_.output_scales), matrix.channels)},
      product.sources,
      at(blueprint_.source_of_slot)};
  JobArguments<ArrangeTables> arguments{job, {}, {}, overlaps};
  if (in_records && call.rows <= 128) {
    constexpr int kRanksAlongK = 4;
    arguments.codes = lookahead_over(matrix.words, code_bytes(product), kRanksAlongK, job.tasks());
  }
  if (matrix.scales.data != nullptr) {
    const int64_t entries = int64_t{pieces(matrix.columns, matrix.group_size)} * matrix.channels;
    arguments.scales = lookahead_over(matrix.scales.data, 2 * entries, 1, job.tasks());
  }
  run_job(product.format, arguments, context);
}

void multiply_foreign(const ForeignProduct& product, Call call, const Context& context,
                      const Allocate& allocate) {
  if (context.is_host()) return multiply_foreign_on_host(product, call, *context.threads);
  const Layer& layer = layer_for(product);
  call.context = context;
  std::byte* memory = allocate(layer.stage.bytes() + layer.backend->workspace_bytes(call));
  call.workspace = memory + layer.stage.bytes();
  layer.stage.fill(product, memory, context, kernels_overlap_on(context.device), call);
  layer.backend->multiply(call);
}

}  // namespace bitkiln::cuda
