#include "cuda/runtime/kernel_source.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace bitkiln::cuda {
namespace {

template <class Enum>
int number(Enum value) {
  return static_cast<int>(value);
}

std::string wgmma_statement(const KernelFormat& format, const KernelShape& shape, int rows) {
  const Element element = format.segments.front().element;
  const bool integers = shape.byte_operands && is_integer(element);
  const char* types = integers ? "k32.s32.s8.s8"
                      : !shape.byte_operands
                          ? (format.operand == Real::kF16 ? "k16.f32.f16.f16" : "k16.f32.bf16.bf16")
                      : element == Element::kE4M3 ? "k32.f32.e4m3.e4m3"
                                                  : "k32.f32.e5m2.e4m3";
  const char* signs_and_order = integers ? "" : shape.byte_operands ? ", 1, 1" : ", 1, 1, 0";
  const int sums = rows / 2;
  std::string registers;
  std::string constraints;
  for (int i = 0; i < sums; ++i) {
    registers += text("{}%{}", i == 0 ? "" : ", ", i);
    constraints += text("{}\"+{}\"(sums[{}])", i == 0 ? "" : ", ", integers ? 'r' : 'f', i);
  }
  return text(
      "  if constexpr (kRows == {}) asm volatile(\"wgmma.mma_async.sync.aligned.m64n{}{} \"\n"
      "    \"{{{}}}, {{%{}, %{}, %{}, %{}}}, %{}, %{}{};\"\n"
      "    : {}\n"
      "    : \"r\"(weights[0]), \"r\"(weights[1]), \"r\"(weights[2]), \"r\"(weights[3]),\n"
      "      \"l\"(x_descriptor), \"n\"(int{{kAdds}}));\n",
      rows, rows, types, registers, sums, sums + 1, sums + 2, sums + 3, sums + 4, sums + 5,
      signs_and_order, constraints);
}

std::string warpgroup_mma(const KernelFormat& format, const KernelShape& shape) {
  std::string statements;
  const TileHeights heights = shape.heights();
  for (const int rows : heights.rows) {
    if (rows > 0) statements += wgmma_statement(format, shape, rows / shape.row_parts());
  }
  return text(
      "template <int kRows, bool kAdds, class Sum>\n"
      "BITKILN_INLINE void warpgroup_mma(Sum* sums, const u32* weights, u64 x_descriptor) {{\n"
      "{}}}\n",
      statements);
}

std::string initializer_of(const BytePlanes& table) {
  const auto list = [](std::span<const u32> words) {
    std::string listed;
    for (const u32 word : words) listed += text("{:#x}, ", word);
    return listed;
  };
  return text("{{.of_bytes = {}, .exponent = {}, .halves = {{{}}}, .bfloats = {{{}}}}}",
              table.of_bytes, table.exponent, list(table.halves), list(table.bfloats));
}

std::string initializer_of(const KernelShape& shape) {
  return text(
      "{{.engine = Engine({}), .scaling = Scaling({}), .rows = {}, .warp_strips = {}, .slice_warps "
      "= {}, .k_slices = {}, .cluster = {}, .stage_blocks = {}, .weight_stages = {}, .x_stages = "
      "{}, .batch_steps = {}, .stages_outputs = {}, .routed = {}, .byte_operands = {}, "
      ".picks_among = {}, .reads_ids = {}, .multicast = Multicast({}), .table_in_shared = {}}}",
      number(shape.engine), number(shape.scaling), shape.rows, shape.warp_strips, shape.slice_warps,
      shape.k_slices, shape.cluster, shape.stage_blocks, shape.weight_stages, shape.x_stages,
      shape.batch_steps, shape.stages_outputs, shape.routed, shape.byte_operands, shape.picks_among,
      shape.reads_ids, number(shape.multicast), shape.table_in_shared);
}

}  // namespace

std::string specialised(const std::string& definitions, std::string_view kernel,
                        const std::string& afterwards) {
  return text(
      "#include \"cuda/kernels/linear/row_config.hpp\"\n"
      "namespace bitkiln::cuda {{\n{}}}\n"
      "#include \"{}.cuh\"\n"
      "namespace bitkiln::cuda {{\n{}}}\n",
      definitions, kernel, afterwards);
}

int KernelFormat::largest_record() const {
  return std::ranges::max(segments, {}, &RecordFormat::bytes).bytes();
}

std::string describe(const KernelShape& shape) {
  const char* engine = shape.engine == Engine::kWarpgroups ? "wgmma"
                       : shape.engine == Engine::kWarps    ? "mma.sync"
                                                           : "portable mma.sync";
  std::string description =
      text("{}, {} rows x {} channels", engine, shape.rows, shape.strips() * kStripChannels);
  if (shape.byte_operands) description += ", 8-bit operands";
  if (shape.k_slices > 1) description += text(", K in {} slices", shape.k_slices);
  if (shape.cluster > 1) description += text(", K over a cluster of {}", shape.cluster);
  if (shape.multicast != Multicast::kNone) description += ", multicast";
  if (shape.picks_among > 0) description += ", picks its expert";
  if (shape.reads_ids) description += ", unsorted routes";
  return shape.routed ? description + ", routed" : description;
}

std::string initializer_of(const RecordFormat& record) {
  const bool has_table = record.element == Element::kTable;
  return text(
      "{{.element = Element({}), .bits = {}, .unit = {}, .zero_point = {}, "
      ".scales = ScaleKind({}), .has_zero_points = {}, .rounds_to_int8 = {}, .ragged_units = {}, "
      ".has_offsets = {}, .tables_apart = {}{}}}",
      number(record.element), record.bits, record.unit, record.zero_point, number(record.scales),
      record.has_zero_points, record.rounds_to_int8, record.ragged_units, record.has_offsets,
      record.tables_apart, has_table ? ", .table = " + initializer_of(record.table) : "");
}

KernelSource multiply_source(const KernelFormat& format, KernelShape shape,
                             const Epilogue& epilogue) {
  if (epilogue.activates) shape.stages_outputs = false;
  std::string formats;
  for (const RecordFormat& record : format.segments) formats += initializer_of(record) + ", ";
  const std::string definitions = text(
      "constexpr RecordFormat kFormats[] = {{{}}};\n"
      "constexpr Real kOperand = Real({});\n"
      "constexpr Real kOutput = Real({});\n"
      "constexpr KernelShape kShape{};\n"
      "constexpr bool kPairsGates = {};\n"
      "constexpr Epilogue kEpilogue{{.scales_rows = {}, .adds_residual = {}, .activates = {}, "
      ".alternates = {}, .activation = Activation({})}};\n",
      formats, number(format.operand), number(format.output), initializer_of(shape),
      format.pairs_gates, epilogue.scales_rows, epilogue.adds_residual, epilogue.activates,
      epilogue.alternates, number(epilogue.activation));
  const bool wgmma = shape.engine == Engine::kWarpgroups;
  const std::string label =
      text("{}-bit {}{}{}{}", format.segments.front().pair_bits() / 2.0, describe(shape),
           epilogue.scales_rows ? ", norm" : "", epilogue.activates ? ", activation" : "",
           epilogue.adds_residual ? ", residual" : "");
  return {"bitkiln_multiply", label,
          specialised(definitions, "cuda/kernels/linear/multiply",
                      wgmma ? warpgroup_mma(format, shape) : "")};
}

KernelSource gather_source() {
  return {"bitkiln_gather", "gather", specialised("", "cuda/kernels/linear/gather")};
}

KernelSource route_source() {
  return {"bitkiln_route", "route", specialised("", "cuda/kernels/linear/route")};
}

KernelSource rounding_source(const KernelFormat& format) {
  const bool integers = is_integer(format.segments.front().element);
  return {"bitkiln_round_rows", integers ? "rounding to int8" : "rounding to FP8",
          specialised(text("constexpr Real kInput = Real({});\nconstexpr bool kToIntegers = {};\n",
                           number(format.operand), integers),
                      "cuda/kernels/linear/round_rows")};
}

KernelSource norm_source(Real type, int width) {
  return {"bitkiln_rms_norm", "RMS norm",
          specialised(text("constexpr Real kType = Real({});\nconstexpr int kWidth = {};\n",
                           number(type), width),
                      "cuda/kernels/ops/rms_norm")};
}

KernelSource sum_routes_source(Real type) {
  return {"bitkiln_sum_routes", "sum of routes",
          specialised(text("constexpr Real kType = Real({});\n", number(type)),
                      "cuda/kernels/ops/sum_routes")};
}

KernelSource read_source() {
  return {"bitkiln_read", "read", specialised("", "cuda/kernels/linear/read_floor")};
}

}  // namespace bitkiln::cuda
