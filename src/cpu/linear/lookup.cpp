#include "cpu/linear/lookup.hpp"

#include <algorithm>
#include <span>
#include <vector>

#include "base/error.hpp"
#include "cpu/linear/backend.hpp"
#include "cpu/linear/plan.hpp"
#include "weight/float_rows.hpp"

namespace bitkiln::cpu {
namespace {

CodeValues values_of_codes(const MatrixFormat& format) {
  const Segment& segment = format.segments.front();
  const CodeFamily family = family_of(format.element);
  CodeValues values{};
  for (int code = 0; code < 1 << segment.bits; ++code) {
    values[code] = family == CodeFamily::kTable ? format.table[code]
                   : family == CodeFamily::kMinifloat
                       ? minifloat_to_float(minifloat_type(format.element), code)
                       : static_cast<float>(code - segment.zero_point);
  }
  return values;
}

}  // namespace

void read_channel(const Backend& backend, const std::byte* packed, int64_t channel, float* values) {
  const Layer& layer = layer_of(backend);
  const Blueprint& blueprint = layer.blueprint;
  const Matrix matrix = layer.layout.unpack_channel(packed + blueprint.matrix_offset, channel);
  const Segment& segment = matrix.format.segments.front();
  const std::span row(values, blueprint.in_features());
  look_up_fields(matrix.words.data(), segment.bits, values_of_codes(matrix.format), row);
  for (size_t first = 0; matrix.scales && first < row.size(); first += segment.unit) {
    const auto unit = static_cast<int64_t>(first / segment.unit);
    const std::span part = row.subspan(first, std::min<size_t>(segment.unit, row.size() - first));
    const float scale = matrix.scale_at(0, unit);
    const float offset = matrix.offset_at(0, unit);
    for (float& value : part) value = value * scale + offset;
  }
  if (const float* factors = blueprint.channel_factors.in(packed)) {
    for (float& value : row) value *= factors[channel];
  }
}

void look_up(const Backend& backend, const LookupCall& call, const Threads& threads) {
  const Blueprint& blueprint = layer_of(backend).blueprint;
  check_can_look_up(blueprint);
  for (const int64_t id : std::span(call.ids, call.rows)) {
    if (id >= 0 && id < blueprint.out_features()) continue;
    fail("the id {} is not among the {} rows", id, blueprint.out_features());
  }
  constexpr int64_t kRowsPerTask = 16;
  const int64_t row_bytes = blueprint.in_features() * size_of(call.dtype);
  threads.for_ranges(call.rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
    std::vector<float> values(blueprint.in_features());
    for (int64_t row = begin; row < end; ++row) {
      read_channel(backend, call.packed, call.ids[row], values.data());
      store_floats(values, call.dtype, static_cast<std::byte*>(call.y) + row * row_bytes);
    }
  });
}

}  // namespace bitkiln::cpu
