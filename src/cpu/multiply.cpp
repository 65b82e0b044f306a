#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "cpu/steps.hpp"

namespace bitkiln::cpu {
namespace {

using UnitTable = std::array<float, size_t{kSpanUnits} * kPanel>;

alignas(64) constexpr UnitTable kOnes = [] {
  UnitTable ones{};
  ones.fill(1);
  return ones;
}();

struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_panel;
  int64_t panels;
  float* sums;  // [panels][rows][kPanel]

  float* sums_of(int64_t panel, int64_t row) const { return sums + (panel * rows + row) * kPanel; }
};

void start_sums(const Batch& batch, const Block& block) {
  const float* initial =
      batch.layer.layout.initial_sums(batch.call.packed + batch.layer.blueprint.matrix_offset);
  if (initial == nullptr) return std::fill(block.sums, block.sums_of(block.panels, 0), 0.0F);
  for (int64_t panel = 0; panel < block.panels; ++panel) {
    for (int64_t row = 0; row < block.rows; ++row) {
      std::copy_n(initial + (block.first_panel + panel) * kPanel, kPanel,
                  block.sums_of(panel, row));
    }
  }
}

void add_spans(const Batch& batch, const Block& block) {
  const Layer& layer = batch.layer;
  const Layout& layout = layer.layout;
  const MatrixFormat& format = layout.format();
  const std::byte* matrix = batch.call.packed + layer.blueprint.matrix_offset;
  const float* unit_factors = layer.blueprint.unit_factors.in(batch.call.packed);
  alignas(64) UnitTable scales;
  alignas(64) UnitTable offsets;

  SpanTables tables{};
  tables.kind = format.scales;
  tables.narrow_zero_points = layout.narrow_zero_points();
  SpanProduct product{};
  product.rows = static_cast<int>(block.rows);
  product.scales = format.rounds_to_int8 ? kOnes.data() : scales.data();
  product.inner_scales = scales.data();
  product.inner_offsets = offsets.data();

  int64_t index = 0;
  for (const Span& span : layout.spans()) {
    const Segment& segment = format.segments[span.segment];
    const SpanKernel& kernel = batch.plan.method.kernels[span.segment];
    tables.units = span.units;
    tables.offset = (format.has_zero_points ? 0 : segment.zero_point) - kernel.centre;
    if (unit_factors != nullptr) tables.unit_factors = unit_factors + span.first_unit;
    const bool has_offsets = format.has_zero_points || tables.offset != 0 || format.rounds_to_int8;
    product.offsets = has_offsets && !format.rounds_to_int8 ? offsets.data() : nullptr;
    product.slots = span.slots;
    product.unit = span.unit;
    product.bits = segment.bits;
    product.x = batch.cells(index, block.first_row);
    product.terms = batch.terms(index++, block.first_row);

    for (int64_t i = 0, panel = block.first_panel; i < block.panels; ++i, ++panel) {
      tables.scales = matrix + layout.scales_at(panel, span.first_unit);
      if (format.has_zero_points) {
        tables.zero_points = matrix + layout.zero_points_at(panel, span.first_unit);
      }
      layer.kernels.rows->widen_tables(tables, scales.data(),
                                       has_offsets ? offsets.data() : nullptr);
      product.codes = matrix + layout.codes_at(panel, span.first_word);
      product.sums = block.sums_of(i, 0);
      kernel.multiply(product);
    }
  }
}

const float* table_from(const Batch& batch, const SideTable<float>& table, int64_t channel) {
  return table ? table.in(batch.call.packed) + channel : nullptr;
}

// Converts the bias of `count` channels into `buffer`. Null if there is none.
const float* bias_from(const Batch& batch, int64_t channel, int64_t count, float* buffer) {
  const Call& call = batch.call;
  if (call.bias == nullptr) return nullptr;
  const auto* bias = static_cast<const std::byte*>(call.bias) + channel * size_of(call.bias_dtype);
  batch.layer.kernels.rows->load(call.bias_dtype, bias, count, buffer);
  return buffer;
}

std::byte* output_at(const Batch& batch, int64_t row, int64_t channel) {
  const int64_t index = (batch.first_row + row) * batch.layer.blueprint.out_features() + channel;
  return static_cast<std::byte*>(batch.call.y) + index * size_of(batch.call.dtype);
}

void write_outputs(const Batch& batch, const Block& block, int64_t panel) {
  const Blueprint& blueprint = batch.layer.blueprint;
  const RowKernels& kernels = *batch.layer.kernels.rows;
  const int64_t channel = (block.first_panel + panel) * kPanel;
  const int64_t count = std::min<int64_t>(kPanel, blueprint.out_features() - channel);
  if (count <= 0) return;
  alignas(64) std::array<float, kPanel> bias;
  Finish finish{table_from(batch, blueprint.channel_factors, channel), 1,
                bias_from(batch, channel, count, bias.data())};
  const float* output_scales = table_from(batch, blueprint.output_scales, channel);
  const int64_t y_stride = blueprint.out_features() * size_of(batch.call.dtype);
  std::byte* y = output_at(batch, block.first_row, channel);
  for (int64_t row = 0; row < block.rows; ++row) {
    float* sums = block.sums_of(panel, row);
    if (output_scales != nullptr) kernels.multiply(sums, count, output_scales);
    finish.row_factor = batch.row_factor(block.first_row + row);
    kernels.finish(sums, count, finish, batch.call.dtype, y + row * y_stride);
  }
}

void write_products(const Batch& batch, const Block& block, int64_t panel) {
  const Blueprint& blueprint = batch.layer.blueprint;
  const int64_t channel = (block.first_panel + panel) * kPanel;
  const int64_t count = std::min<int64_t>(kPanel, blueprint.matrix.channels - channel);
  const Finish finish{table_from(batch, blueprint.channel_factors, channel),
                      batch.layer.after.normaliser(), nullptr};
  for (int64_t row = 0; row < block.rows; ++row) {
    batch.layer.kernels.rows->finish(block.sums_of(panel, row), count, finish, DType::kF32,
                                     batch.products(block.first_row + row) + channel);
  }
}

int64_t blocks_across(const Batch& batch) {
  return ceil_div(batch.layer.layout.panels(), batch.plan.block_panels);
}

}  // namespace

int64_t count_blocks(const Batch& batch) {
  return ceil_div(batch.rows, batch.plan.block_rows) * blocks_across(batch);
}

void multiply_block(const Batch& batch, int64_t index, float* scratch) {
  const Plan& plan = batch.plan;
  const int64_t across = blocks_across(batch);
  const int64_t first_row = index / across * plan.block_rows;
  const int64_t first_panel = index % across * plan.block_panels;
  const Block block{first_row, std::min(plan.block_rows, batch.rows - first_row), first_panel,
                    std::min(plan.block_panels, batch.layer.layout.panels() - first_panel),
                    scratch};
  start_sums(batch, block);
  add_spans(batch, block);
  for (int64_t panel = 0; panel < block.panels; ++panel) {
    (batch.layer.after ? write_products : write_outputs)(batch, block, panel);
  }
}

void transform_products(const Batch& batch, int64_t row, float* scratch) {
  const Layer& layer = batch.layer;
  const int64_t count = layer.blueprint.out_features();
  float* values = batch.products(row);
  float* spare = scratch;
  layer.after.apply(layer.kernels, values, spare, layer.blueprint.matrix.channels);
  const Finish finish{table_from(batch, layer.blueprint.output_scales, 0), batch.row_factor(row),
                      bias_from(batch, 0, count, spare)};
  layer.kernels.rows->finish(values, count, finish, batch.call.dtype, output_at(batch, row, 0));
}

}  // namespace bitkiln::cpu
