#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <vector>

#include "base/arithmetic.hpp"
#include "cpu/linear/condensed_codes.hpp"
#include "cpu/linear/fine_quads.hpp"
#include "cpu/linear/stages.hpp"

namespace bitkiln::cpu {
namespace {

using UnitTable = std::array<float, size_t{kSpanUnits} * kPanel>;

template <int kValue>
alignas(64) constexpr UnitTable kConstant = [] {
  UnitTable table{};
  table.fill(kValue);
  return table;
}();

struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_panel;
  int64_t panels;
  int64_t parts;
  float* sums;  // [panels][rows][parts][kPanel]

  float* sums_of(int64_t panel, int64_t row) const {
    return sums + (panel * rows + row) * parts * kPanel;
  }
};

void start_sums(const Batch& batch, const Block& block) {
  std::fill(block.sums, block.sums_of(block.panels, 0), 0.0F);
  const float* initial =
      batch.layer.layout.initial_sums(batch.call.packed + batch.layer.blueprint.matrix_offset);
  for (int64_t panel = 0; initial != nullptr && panel < block.panels; ++panel) {
    for (int64_t row = 0; row < block.rows; ++row) {
      std::copy_n(initial + (block.first_panel + panel) * kPanel, kPanel,
                  block.sums_of(panel, row));
    }
  }
}

// Leaves each row's total in its first part.
void add_up_parts(const Batch& batch, const Block& block, int64_t panel) {
  for (int64_t part = 1; part < block.parts; ++part) {
    for (int64_t row = 0; row < block.rows; ++row) {
      float* sums = block.sums_of(panel, row);
      batch.layer.kernels.rows->add(sums, kPanel, sums + part * kPanel);
    }
  }
}

int block_shift(int unit) { return std::countr_zero(static_cast<unsigned>(kSpan / unit)); }

// OffsetProduct::tables for one span of one panel.
SpanTables offset_tables(const Layout& layout, const std::byte* matrix, int64_t panel,
                         int64_t index) {
  const Span& span = layout.spans()[index];
  SpanTables tables{};
  tables.units = span.units;
  tables.kind = layout.format().scales;
  tables.scales = matrix + layout.offsets_at(panel, span.first_unit);
  tables.block_factors = matrix + layout.offset_factors_at(panel, index);
  tables.block_shift = block_shift(span.unit);
  return tables;
}

// Room for condensed codes as the kernels take them. It stays in the first-level cache.
template <int kSpans>
class WidenedCodes {
 public:
  // The codes of a panel's spans from `first` to `end`: in place, unless they are condensed.
  const std::byte* of(const Layer& layer, const std::byte* matrix, int64_t panel, int64_t first,
                      int64_t end) {
    const Layout& layout = layer.layout;
    const Element element = layout.format().element;
    const auto packed = [&](int64_t span) {
      return matrix + layout.codes_at(panel, layout.spans()[span].first_byte);
    };
    if (!is_condensed(element)) return packed(first);
    for (int64_t span = first; span < end; ++span) {
      layer.kernels.rows->widen_codes(element, layout.spans()[span].slots, packed(span),
                                      &bytes_[two_bit_bytes((span - first) * kSpan)]);
    }
    return bytes_.data();
  }

 private:
  alignas(64) std::array<std::byte, two_bit_bytes(int64_t{kSpans} * kSpan)> bytes_;
};

constexpr int kWidenedRowSpans = 2;

// Calls one method's kernels. A call can take under 100 ns, so all that it can is worked out once.
class SpanMultiplier {
 public:
  SpanMultiplier(const Batch& batch, const Plan::Operands& operands, int64_t rows)
      : layer_(batch.layer),
        layout_(batch.layer.layout),
        method_(*operands.method),
        widen_units_(batch.layer.kernels.rows->widen_units),
        add_offsets_(batch.layer.kernels.rows->add_offsets),
        matrix_(batch.call.packed + batch.layer.blueprint.matrix_offset),
        unit_factors_(batch.layer.blueprint.unit_factors.in(batch.call.packed)),
        cells_(batch.cells(operands, 0, 0)),
        terms_(batch.terms(operands, 0, 0)),
        batch_rows_(batch.rows),
        parts_(operands.parts) {
    tables_.kind = layout_.format().scales;
    tables_.narrow_zero_points = layout_.narrow_zero_points();
    product_.rows = static_cast<int>(rows * parts_);
    product_.scales = layout_.format().rounds_to_int8 ? kConstant<1>.data() : scales_.data();
    product_.keeps_order = batch.layer.options.batch_invariant;
    product_.streams_into_l2 = batch.layer.streams_into_l2;
    product_.inner_scales = scales_.data();
    product_.inner_offsets = offsets_.data();
    product_.table = &layout_.table();
  }

  SpanMultiplier(const SpanMultiplier&) = delete;
  SpanMultiplier& operator=(const SpanMultiplier&) = delete;

  ~SpanMultiplier() {
    if (holds_registers_) method_.engine->release_registers();
  }

  void set_x_is_cold(bool cold) { product_.x_is_cold = cold; }

  // Adds to `sums` the product of one span of one panel with the rows from `row` on.
  void add(int64_t index, int64_t panel, int64_t row, float* sums) {
    const Span& span = layout_.spans()[index];
    if (span.segment != segment_) enter_segment(span.segment);
    tables_.units = span.units;
    tables_.scales = matrix_ + layout_.scales_at(panel, span.first_unit);
    tables_.block_factors = matrix_ + layout_.scale_factors_at(panel, index);
    if (unit_factors_ != nullptr) tables_.unit_factors = unit_factors_ + span.first_unit;
    if (layout_.format().has_zero_points) {
      tables_.zero_points = matrix_ + layout_.zero_points_at(panel, span.first_unit);
    }
    widen_units_(tables_, 0, span.units, scales_.data(), offsets_.data());

    product_.codes = widened_.of(layer_, matrix_, panel, index, index + 1);
    product_.slots = span.slots;
    product_.x = cells_ + (index * batch_rows_ + row) * parts_ * row_cells_;
    product_.terms = terms_ + (index * batch_rows_ + row) * parts_ * kSpanUnits;
    product_.sums = sums;
    multiply_(product_);
    if (!layout_.format().has_offsets) return;
    add_offsets_({offset_tables(layout_, matrix_, panel, index),
                  method_.kernels[span.segment].centre, scales_.data(), product_.rows, 1,
                  product_.terms, sums});
  }

 private:
  void enter_segment(int index) {
    const MatrixFormat& format = layout_.format();
    const Segment& segment = format.segments[index];
    const SpanKernel& kernel = method_.kernels[index];
    segment_ = index;
    const bool has_many_rows = product_.rows > kernel.fused_rows;
    multiply_ =
        has_many_rows && kernel.multiply_many != nullptr ? kernel.multiply_many : kernel.multiply;
    tables_.offset = (format.has_zero_points ? 0 : segment.zero_point) - kernel.centre;
    if (format.has_offsets) tables_.offset = 0;  // add_offsets_ makes up for the centre
    tables_.block_shift = block_shift(segment.unit);
    tables_.repeats_zero_points = kernel.repeats_zero_points;
    const bool has_offsets = format.has_zero_points || tables_.offset != 0;
    if (!format.has_zero_points) {
      const int entries = kSpan / segment.unit * kPanel;
      if (kernel.repeats_zero_points) {
        std::memset(offsets_.data(), segment.zero_point, entries * sizeof(float));
      } else if (has_offsets || format.rounds_to_int8 || kernel.subtracts_zero_points) {
        std::fill_n(offsets_.data(), entries, static_cast<float>(tables_.offset));
      }
    }
    if (format.rounds_to_int8) {
      product_.offsets = kernel.raises_weights ? kConstant<128>.data() : nullptr;
    } else {
      product_.offsets = has_offsets && !kernel.subtracts_zero_points ? offsets_.data() : nullptr;
    }
    product_.unit = segment.unit;
    product_.bits = segment.bits;
    if (method_.engine->claim_registers != nullptr && has_many_rows) {
      method_.engine->claim_registers(segment.unit);
      holds_registers_ = true;
    }
  }

  alignas(64) UnitTable scales_;
  alignas(64) UnitTable offsets_;
  WidenedCodes<1> widened_;
  const Layer& layer_;
  const Layout& layout_;
  const Method& method_;
  WidenUnits widen_units_;
  decltype(RowKernels::add_offsets) add_offsets_;
  const std::byte* matrix_;
  const float* unit_factors_;
  const uint32_t* cells_;
  const UnitTerms* terms_;
  int64_t batch_rows_;
  int64_t parts_;
  int64_t row_cells_ = method_.row_cells();
  int segment_ = -1;
  bool holds_registers_ = false;
  decltype(SpanKernel::multiply) multiply_ = nullptr;
  SpanTables tables_{};
  SpanProduct product_{};
};

void sum_whole_rows(const Batch& batch, const Block& block) {
  SpanMultiplier whole(batch, batch.plan.whole, block.rows);
  for (int64_t span = 0, spans = std::ssize(batch.layer.layout.spans()); span < spans; ++span) {
    for (int64_t panel = 0; panel < block.panels; ++panel) {
      whole.set_x_is_cold(panel == 0 && !batch.plan.x_stays_cached);
      whole.add(span, block.first_panel + panel, block.first_row, block.sums_of(panel, 0));
    }
  }
}

// A function of its own, for the size of its tables.
[[gnu::noinline]] void sum_ragged_rows(const Batch& batch, const Block& block) {
  static_assert(kSpan == kRaggedSlots);
  alignas(64) std::array<float, size_t{kSpan} * kPanel> scales;
  alignas(64) std::array<float, size_t{kSpan} * kPanel> offsets;
  const Layout& layout = batch.layer.layout;
  const MatrixFormat& format = layout.format();
  const std::byte* matrix = batch.call.packed + batch.layer.blueprint.matrix_offset;
  const float* unit_factors = batch.layer.blueprint.unit_factors.in(batch.call.packed);
  SpanTables tables{};
  tables.kind = format.scales;
  tables.narrow_zero_points = layout.narrow_zero_points();
  SpanProduct product{};
  product.slots = product.unit = kSpan;
  product.rows = static_cast<int>(block.rows);
  product.scales = kConstant<1>.data();
  product.streams_into_l2 = batch.layer.streams_into_l2;
  product.inner_scales = scales.data();
  product.inner_offsets = offsets.data();
  for (int64_t index = 0; index < std::ssize(layout.spans()); ++index) {
    const Span& span = layout.spans()[index];
    const Segment& segment = format.segments[span.segment];
    const SpanKernel& kernel = batch.plan.whole.method->kernels[span.segment];
    tables.units = span.units;
    tables.offset = (format.has_zero_points ? 0 : segment.zero_point) - kernel.centre;
    if (unit_factors != nullptr) tables.unit_factors = unit_factors + span.first_unit;
    if (index == 0 || layout.spans()[index - 1].segment != span.segment) {
      std::fill_n(offsets.data(), span.units * kPanel, static_cast<float>(tables.offset));
    }
    product.bits = segment.bits;
    product.unit_in_block =
        reinterpret_cast<const uint8_t*>(matrix + layout.unit_in_block_at(span.first_slot));
    product.x = batch.cells(batch.plan.whole, index, block.first_row);
    product.terms = batch.terms(batch.plan.whole, index, block.first_row);
    for (int64_t i = 0, panel = block.first_panel; i < block.panels; ++i, ++panel) {
      tables.scales = matrix + layout.scales_at(panel, span.first_unit);
      if (format.has_zero_points) {
        tables.zero_points = matrix + layout.zero_points_at(panel, span.first_unit);
      }
      batch.layer.kernels.rows->widen_units(tables, 0, span.units, scales.data(), offsets.data());
      product.codes = matrix + layout.codes_at(panel, span.first_byte);
      product.sums = block.sums_of(i, 0);
      kernel.multiply(product);
    }
  }
}

void sum_limbs(const Batch& batch, const Block& block) {
  SpanMultiplier limbs(batch, batch.plan.limbs, block.rows);
  SpanMultiplier whole(batch, batch.plan.whole, 1);
  const bool* unsplit = &batch.unsplit(0, 0);
  for (int64_t span = 0, spans = std::ssize(batch.layer.layout.spans()); span < spans; ++span) {
    bool any_split = false;
    for (int64_t row = 0; row < block.rows; ++row, ++unsplit) {
      if (*unsplit) whole.add(span, block.first_panel, row, block.sums_of(0, row));
      any_split = any_split || !*unsplit;
    }
    if (any_split) limbs.add(span, block.first_panel, 0, block.sums);
  }
}

// For a batch of one row: adds the product of its spans from `first` to `end`, of one segment.
void add_row_product(const Batch& batch, const Plan::Operands& operands, int64_t panel,
                     int64_t first, int64_t end, float* sums) {
  const Layout& layout = batch.layer.layout;
  const MatrixFormat& format = layout.format();
  const Span& span = layout.spans()[first];
  const Span& last = layout.spans()[end - 1];
  const SpanKernel& kernel = operands.method->kernels[span.segment];
  const std::byte* matrix = batch.call.packed + batch.layer.blueprint.matrix_offset;
  const float* unit_factors = batch.layer.blueprint.unit_factors.in(batch.call.packed);
  const bool has_table = format.has_zero_points;
  const SpanTables tables{
      .units = span.units,
      .kind = format.scales,
      .scales = matrix + layout.scales_at(panel, span.first_unit),
      .unit_factors = unit_factors != nullptr ? unit_factors + span.first_unit : nullptr,
      .zero_points = has_table ? matrix + layout.zero_points_at(panel, span.first_unit) : nullptr,
      .narrow_zero_points = layout.narrow_zero_points(),
      .offset = (has_table ? 0 : format.segments[span.segment].zero_point) - kernel.centre,
      .repeats_zero_points = false,
      .block_factors = matrix + layout.scale_factors_at(panel, first),
      .block_shift = block_shift(span.unit)};
  WidenedCodes<kWidenedRowSpans> widened;
  kernel.multiply_row({widened.of(batch.layer, matrix, panel, first, end),
                       matrix + layout.codes_at(panel, span.first_byte),
                       static_cast<int>(last.first_slot + last.slots - span.first_slot), span.unit,
                       operands.parts, batch.layer.streams_into_l2, tables,
                       batch.layer.kernels.rows->widen_units, batch.cells(operands, first, 0),
                       batch.terms(operands, first, 0),
                       batch.plan.limbs ? fine_quads_from(batch, first) : nullptr,
                       static_cast<uint32_t>(span.first_slot), sums});
  for (int64_t index = first; format.has_offsets && index < end; ++index) {
    batch.layer.kernels.rows->add_offsets({offset_tables(layout, matrix, panel, index), 0, nullptr,
                                           1, operands.parts, batch.terms(operands, index, 0),
                                           sums});
  }
}

// The same as sum_whole_rows() or sum_limbs(), in as few calls of the row kernels as can be.
void sum_one_row(const Batch& batch, const Block& block, const Plan::Operands& operands) {
  const std::vector<Span>& spans = batch.layer.layout.spans();
  const auto is_unsplit = [&](int64_t span) { return batch.plan.limbs && batch.unsplit(span, 0); };
  const MatrixFormat& format = batch.layer.layout.format();
  // A row of bytes gets its offsets after each span, in the same order as several rows do.
  const bool joins_spans = batch.plan.limbs || !format.has_offsets;
  const int64_t most_spans = !joins_spans                   ? 1
                             : is_condensed(format.element) ? kWidenedRowSpans
                                                            : std::ssize(spans);
  std::optional<SpanMultiplier> whole;
  for (int64_t i = 0, panel = block.first_panel; i < block.panels; ++i, ++panel) {
    for (int64_t first = 0, end = 1; first < std::ssize(spans); first = end++) {
      if (is_unsplit(first)) {
        if (!whole) whole.emplace(batch, batch.plan.whole, 1);
        whole->add(first, panel, 0, block.sums_of(i, 0));
        continue;
      }
      while (end - first < most_spans && end < std::ssize(spans) &&
             spans[end].segment == spans[first].segment && !is_unsplit(end)) {
        ++end;
      }
      add_row_product(batch, operands, panel, first, end, block.sums_of(i, 0));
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
  const int64_t y_bytes = count * size_of(batch.call.dtype);
  std::byte* y = output_at(batch, block.first_row, channel);
  for (int64_t row = 0; row < block.rows; ++row) {
    // Each row's part of y is in other cache lines, which the hardware does not foresee.
    constexpr int64_t kRowsAhead = 8;
    for (int64_t byte = 0; row + kRowsAhead < block.rows && byte < y_bytes; byte += 64) {
      __builtin_prefetch(y + (row + kRowsAhead) * y_stride + byte, 1);
    }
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

void multiply_block(const Batch& batch, const Block& block) {
  const Plan::Operands& preferred = batch.plan.limbs ? batch.plan.limbs : batch.plan.whole;
  const bool has_row_kernel = batch.rows == 1 && preferred.method->has_row_kernels;
  start_sums(batch, block);
  if (batch.layer.layout.format().is_ragged()) {
    sum_ragged_rows(batch, block);
  } else if (has_row_kernel) {
    sum_one_row(batch, block, preferred);
  } else {
    (batch.plan.limbs ? sum_limbs : sum_whole_rows)(batch, block);
  }
  for (int64_t panel = 0; panel < block.panels; ++panel) {
    if (!has_row_kernel) add_up_parts(batch, block, panel);
    (batch.layer.after ? write_products : write_outputs)(batch, block, panel);
  }
}

}  // namespace

int64_t count_strips(const Batch& batch) {
  return ceil_div(batch.rows, batch.plan.block_rows) * batch.layer.layout.panels();
}

void multiply_strips(const Batch& batch, int64_t first, int64_t end, float* scratch) {
  const Plan& plan = batch.plan;
  const int64_t panels = batch.layer.layout.panels();
  while (first < end) {
    const int64_t first_row = first / panels * plan.block_rows;
    const int64_t first_panel = first % panels;
    const Block block{first_row,
                      std::min(plan.block_rows, batch.rows - first_row),
                      first_panel,
                      even_part(std::min(end - first, panels - first_panel), plan.block_panels),
                      std::max(plan.whole.parts, plan.limbs.parts),
                      scratch};
    multiply_block(batch, block);
    first += block.panels;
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
