#include "cuda/linear/expansion.hpp"

#include <algorithm>
#include <climits>

#include "base/error.hpp"
#include "cuda/linear/backend.hpp"
#include "cuda/transforms/transforms.hpp"

namespace bitkiln::cuda {
namespace {

constexpr int64_t kMostWeights = 65535;  // a grid's limit in y

std::string expansion_constants(const RecordFormat& record, Real dense_type) {
  return text("constexpr RecordFormat kRecord{};\nconstexpr Real kDenseType = Real({});\n",
              initializer_of(record), static_cast<int>(dense_type));
}

}  // namespace

std::array<int64_t, 2> expanded_shape(const Blueprint& blueprint) {
  if (blueprint.has_transforms()) return {blueprint.matrix.channels, blueprint.columns()};
  return {blueprint.out_features(), blueprint.in_features()};
}

bool expands_exactly(const Blueprint& blueprint, const PackedMatrix& matrix) {
  const Weight& weight = blueprint.outline;
  const auto decodes_exactly = [](const RecordFormat& record) {
    const CodeFamily family = family_of(record.element);
    return expansion_scaling(record) == Scaling::kSums && !record.has_offsets &&
           (family == CodeFamily::kInteger || family == CodeFamily::kMinifloat);
  };
  const bool has_one_scale = !weight.outer_scale && !weight.final_scale && !weight.scale.divides &&
                             weight.rounding == Rounding::kNone;
  return !blueprint.has_transforms() && has_one_scale &&
         std::ranges::all_of(matrix.records(), decodes_exactly);
}

KernelSource expansion_source(const RecordFormat& record, Real dense_type) {
  return {"bitkiln_expand", text("expansion of {}-bit codes", record.pair_bits() / 2.0),
          specialised(expansion_constants(record, dense_type), "cuda/kernels/linear/expand")};
}

std::vector<ExpandArguments> expansion_arguments(const Blueprint& blueprint,
                                                 const PackedMatrix& matrix,
                                                 const ExpandCall& call) {
  const auto* records = reinterpret_cast<const char*>(call.packed + blueprint.matrix_offset);
  const auto [outputs, inputs] = expanded_shape(blueprint);
  ExpandArguments next{
      .records = records,
      .normalizers = reinterpret_cast<const float*>(records + matrix.normalizers_offset()),
      .unit_factors = blueprint.unit_factors.in(call.packed),
      .channel_factors = blueprint.channel_factors.in(call.packed),
      .source_of_slot = blueprint.source_of_slot.in(call.packed),
      .dense = static_cast<char*>(call.dense),
      .weight_stride = call.weight_stride,
      .strips = matrix.strips(),
      .blocks = 0,
      .first_slot = 0,
      .paired_channels = matrix.pairs_gates() ? static_cast<int>(blueprint.matrix.channels) : 0,
      .outputs = static_cast<int>(outputs),
      .inputs = static_cast<int>(inputs)};
  std::vector<ExpandArguments> segments;
  for (const RecordFormat& record : matrix.records()) {
    next.blocks = matrix.blocks(segments.size());
    segments.push_back(next);
    next.records += int64_t{next.blocks} * next.strips * record.bytes();
    if (next.unit_factors != nullptr) next.unit_factors += int64_t{next.blocks} * record.units();
    next.first_slot += next.blocks * kBlockSlots;
  }
  return segments;
}

void expand(const Blueprint& blueprint, const PackedMatrix& matrix, const ExpandCall& call,
            const Context& context) {
  if (call.weights < 1 || call.weights > kMostWeights) {
    fail("cannot expand {} weights at once; the limit is {}", call.weights, kMostWeights);
  }
  const OnDevice on_device(context.device);
  const std::vector<ExpandArguments> segments = expansion_arguments(blueprint, matrix, call);
  for (size_t i = 0; i < segments.size(); ++i) {
    Kernel::of(expansion_source(matrix.records()[i], real_of(call.dtype)), context.device)
        .launch({.blocks_x = pieces(segments[i].strips * segments[i].blocks, kExpandWarps),
                 .blocks_y = static_cast<int>(call.weights),
                 .threads = kExpandWarps * kLanes,
                 .stream = context.stream},
                &segments[i]);
  }
}

KernelSource lookup_source(const RecordFormat& record, Real dense_type) {
  return {"bitkiln_look_up", text("lookup of {}-bit codes", record.bits),
          specialised(expansion_constants(record, dense_type), "cuda/kernels/linear/look_up")};
}

LookupArguments lookup_arguments(const Blueprint& blueprint, const PackedMatrix& matrix,
                                 const LookupCall& call) {
  check_can_look_up(blueprint);
  if (matrix.pairs_gates()) fail("the rows of an MLP's gates and ups cannot be looked up");
  if (call.rows > INT_MAX) fail("cannot look up {} rows; the limit is {}", call.rows, INT_MAX);
  const ExpandCall whole{call.packed, 1, 0, call.dtype, call.y};
  LookupArguments arguments{};
  arguments.weight = expansion_arguments(blueprint, matrix, whole).front();
  arguments.ids = reinterpret_cast<const i64*>(call.ids);
  return arguments;
}

void launch_lookup(const PackedMatrix& matrix, const LookupCall& call,
                   const LookupArguments& arguments, int device, Stream stream) {
  Kernel::of(lookup_source(matrix.records().front(), real_of(call.dtype)), device)
      .launch({.blocks_x = static_cast<int>(call.rows),
               .blocks_y = pieces(arguments.weight.blocks, kExpandWarps),
               .threads = kExpandWarps * kLanes,
               .stream = stream},
              &arguments);
}

void look_up(const Backend& backend, const LookupCall& call, const Context& context) {
  const PackedMatrix& matrix = matrix_of(backend);
  const LookupArguments arguments = lookup_arguments(blueprint_in(backend), matrix, call);
  const OnDevice on_device(context.device);
  launch_lookup(matrix, call, arguments, context.device, context.stream);
}

}  // namespace bitkiln::cuda
