#include "weight/reference_decoder.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/vectorized.hpp"
#include "weight/trellis.hpp"

namespace bitkiln {
namespace {

CodeValues values_of(const Weight& weight, const CodeRun& run) {
  const Codes& codes = weight.codes;
  CodeValues values{};
  for (int code = 0; code < 1 << run.bits; ++code) {
    switch (family_of(codes.element)) {
      case CodeFamily::kInteger:
        values[code] = static_cast<float>(code - (weight.zero_points ? 0 : run.zero_point));
        break;
      case CodeFamily::kMinifloat:
        values[code] = minifloat_to_float(minifloat_type(codes.element), code);
        break;
      case CodeFamily::kTable:
        values[code] = codes.table[code];
        break;
      case CodeFamily::kTrellis:  // its codes have no values of their own
        break;
    }
  }
  return values;
}

template <Element kCodebook>
const float* trellis_values() {
  static const std::vector<float> values = [] {
    std::vector<float> by_state;
    for (int state = 0; state < 65536; ++state)
      by_state.push_back(trellis::value(kCodebook, state));
    return by_state;
  }();
  return values.data();
}

const float* trellis_values(Element codebook) {
  if (codebook == Element::kTrellisMcg) return trellis_values<Element::kTrellisMcg>();
  if (codebook == Element::kTrellisMul1) return trellis_values<Element::kTrellisMul1>();
  return trellis_values<Element::kTrellis3Inst>();
}

// `values` has an entry for each group or, if the table has one column, any number of entries.
void apply(const ScaleTable& table, int64_t channel, std::span<float> values) {
  if (!table) return;
  const size_t block = table.varies_by_group() ? table.group_block : values.size();
  for (size_t first = 0; first < values.size(); first += block) {
    const std::span<float> part = values.subspan(first, std::min(block, values.size() - first));
    const float factor = table.at(channel, static_cast<int64_t>(first));
    if (table.divides) {
      for (float& value : part) value /= factor;
    } else {
      for (float& value : part) value *= factor;
    }
  }
}

// What each byte stands for, if the table's entries are bytes.
CodeValues byte_values_of(const ScaleTable& table) {
  CodeValues values{};
  if (!table || size_of(table.values.dtype()) != 1) return values;
  std::array<uint8_t, 256> bytes{};
  std::iota(bytes.begin(), bytes.end(), 0);
  const ScaleTable every{.values = Tensor::view(table.values.dtype(), {1, 256}, bytes.data()),
                         .encoding = table.encoding};
  for (const uint8_t byte : bytes) values[byte] = every.at(0, byte);
  return values;
}

// The table's entry for each group.
void load_row(const ScaleTable& table, const CodeValues& byte_values, int64_t channel,
              std::span<float> row) {
  const int64_t first = channel / table.channel_block * std::ssize(row);
  if (!table.varies_by_group() || table.group_block != 1) {
    for (int64_t group = 0; group < std::ssize(row); ++group) row[group] = table.at(channel, group);
  } else if (is_float(table.values.dtype())) {
    load_floats(table.values, first, row);
  } else {
    look_up_fields(table.values.data() + first, 8, byte_values, row);
  }
}

}  // namespace

RowDecoder::RowDecoder(const Weight& weight)
    : weight_(weight),
      scale_values_(byte_values_of(weight.scale)),
      offset_values_(byte_values_of(weight.offset)),
      scales_(weight.groups),
      zero_points_(weight.groups),
      offsets_(weight.offset ? weight.groups : 0) {
  for (const CodeRun& run : weight.codes.runs) code_values_.push_back(values_of(weight, run));
  const int64_t columns = weight.codes.columns();
  const auto* group_of = weight.group_of.data<int32_t>();
  for (int32_t column = 0; column < columns; ++column) {
    if (column + 1 == columns || group_of[column + 1] != group_of[column]) {
      stretches_.push_back({column + 1, group_of[column]});
    }
  }
  if (8 * std::ssize(stretches_) > columns) stretches_.clear();
}

void RowDecoder::decode_fields(int64_t channel, std::span<float> row) const {
  const Codes& codes = weight_.codes;
  const uint32_t* words = codes.words.data<uint32_t>() + channel * codes.words.dim(1);
  for (size_t i = 0; i < codes.runs.size(); ++i) {
    const CodeRun& run = codes.runs[i];
    look_up_fields(words, run.bits, code_values_[i], row.first(run.columns));
    words += run.words();
    row = row.subspan(run.columns);
  }
}

void RowDecoder::decode_trellis(int64_t channel, std::span<float> row) const {
  using trellis::kTileSide;
  const Codes& codes = weight_.codes;
  const float* values = trellis_values(codebook_of(codes.element));
  const int width = pair_bits(codes.element, codes.runs.front().bits);
  const int64_t tiles = std::ssize(row) / kTileSide;
  const uint32_t* first_tile =
      codes.words.data<uint32_t>() + channel / kTileSide * tiles * trellis::tile_words(width);
  for (int index = 0; index < trellis::kTileStates; ++index) {
    if (trellis::channel_of(index) != channel % kTileSide) continue;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const uint32_t* words = first_tile + tile * trellis::tile_words(width);
      row[tile * kTileSide + trellis::column_of(index)] =
          values[trellis::state(words, width, index)];
    }
  }
}

// Weight::group_scale() and group_offset() for a whole row.
void RowDecoder::load_groups(int64_t channel) {
  const int64_t groups = weight_.groups;
  load_row(weight_.scale, scale_values_, channel, scales_);
  apply(weight_.outer_scale, channel, scales_);
  if (weight_.rounding == Rounding::kHalf) {
    for (float& scale : scales_) scale = round_to_half(scale);
  }
  if (weight_.offset) {
    load_row(weight_.offset, offset_values_, channel, offsets_);
    apply(weight_.outer_offset, channel, offsets_);
  }
  if (weight_.zero_points) {
    std::copy_n(weight_.zero_points.data<uint8_t>() + channel * groups, groups,
                zero_points_.begin());
  }
}

template <class Apply>
void RowDecoder::apply_groups(std::span<float> row, const Apply& apply) const {
  if (stretches_.empty()) {
    const auto* group_of = weight_.group_of.data<int32_t>();
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = apply(row[i] - zero_points_[group_of[i]], scales_[group_of[i]]);
    }
  }
  float* value = row.data();
  for (const Stretch& stretch : stretches_) {
    const float zero_point = zero_points_[stretch.group];
    const float scale = scales_[stretch.group];
    const float* end = row.data() + stretch.end;
    // A fixed count spares the short groups of FP4 the set-up of a vector loop.
    for (; end - value >= 16; value += 16) {
#pragma GCC unroll 1
      for (int i = 0; i < 16; ++i) value[i] = apply(value[i] - zero_point, scale);
    }
    for (; value != end; ++value) *value = apply(*value - zero_point, scale);
  }
}

void RowDecoder::add_offsets(std::span<float> row) const {
  if (offsets_.empty()) return;
  if (stretches_.empty()) {
    const auto* group_of = weight_.group_of.data<int32_t>();
    for (size_t i = 0; i < row.size(); ++i) row[i] += offsets_[group_of[i]];
  }
  int32_t column = 0;
  for (const Stretch& stretch : stretches_) {
    const float offset = offsets_[stretch.group];
    for (; column < stretch.end; ++column) row[column] += offset;
  }
}

void RowDecoder::apply_rounding(std::span<float> row) const {
  if (weight_.rounding == Rounding::kHalf) {
    for (float& value : row) value = round_to_half(value);
  } else if (weight_.rounding == Rounding::kInt8) {
    for (float& value : row) value = std::clamp(std::rint(value), -128.0F, 127.0F);
  }
}

void RowDecoder::decode(int64_t channel, std::span<float> row) {
  if (is_trellis(weight_.codes.element)) {
    decode_trellis(channel, row);
  } else {
    decode_fields(channel, row);
  }
  run_vectorized([&] {
    load_groups(channel);
    if (weight_.scale.divides) {
      apply_groups(row, std::divides<float>());
    } else {
      apply_groups(row, std::multiplies<float>());
    }
    add_offsets(row);
    apply_rounding(row);
    apply(weight_.final_scale, channel, row);
  });
}

}  // namespace bitkiln
