#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "weight/fields.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln {
namespace {

using Parts = std::vector<Weight>;

std::string describe_codes(const Codes& codes) {
  std::string runs;
  for (const CodeRun& run : codes.runs) {
    runs += text("{} of {} bits, ", run.columns, pair_bits(codes.element, run.bits) / 2.0);
  }
  return runs + std::string(name_of(codes.element));
}

// EXL2's group maxima are one row for all channels, and kernels need them so.
bool is_one_row_of_groups(const ScaleTable& table) {
  return table.varies_by_group() && table.values.dim(0) == 1 && table.group_block == 1;
}

// Empty if the two can share a matrix.
std::string difference(const Weight& part, const Weight& first) {
  if (part.in_features != first.in_features) {
    return text("has {} inputs, not {}", part.in_features, first.in_features);
  }
  if (describe_codes(part.codes) != describe_codes(first.codes)) {
    return text("has other codes: {}, not {}", describe_codes(part.codes),
                describe_codes(first.codes));
  }
  if (part.groups != first.groups) {
    return text("has another group size: {} groups, not {}", part.groups, first.groups);
  }
  if (part.group_of != first.group_of) return "has its inputs in other groups (act-order)";
  if (part.before != first.before) return "scales, rotates, permutes or rounds its input otherwise";
  if (part.after.hadamard != first.after.hadamard ||
      static_cast<bool>(part.after.scales) != static_cast<bool>(first.after.scales)) {
    return "transforms its output otherwise";
  }
  if (part.rounding != first.rounding) return "rounds its weights otherwise";
  if (part.scale.divides != first.scale.divides) return "applies its scales otherwise";
  if (part.outer_scale.values != first.outer_scale.values &&
      (is_one_row_of_groups(part.outer_scale) || is_one_row_of_groups(first.outer_scale))) {
    return "has other scales for its groups";
  }
  if (part.codes.runs.size() > 1 && part.codes.runs != first.codes.runs) {
    return "has other zero points for its widths";
  }
  if (bool{part.offset} != bool{first.offset}) return "differs in having offsets";
  std::string other;
  for_each_field(
      [&](const Field& field, const auto& own, const auto& firsts) {
        if (field.is_shared && own != firsts) other = text("differs in its {}", field.name);
      },
      part, first);
  return other;
}

// Joins along the first axis. Floats of different types become float32.
Tensor stacked(std::vector<Tensor> pieces) {
  if (std::ranges::any_of(pieces,
                          [&](const Tensor& t) { return t.dtype() != pieces[0].dtype(); })) {
    for (Tensor& piece : pieces) piece = piece.to_float();
  }
  Shape shape = pieces.front().shape();
  shape[0] = 0;
  for (const Tensor& piece : pieces) shape[0] += piece.dim(0);
  Tensor result = Tensor::zeros(pieces.front().dtype(), shape);
  std::byte* out = result.mutable_data();
  for (const Tensor& piece : pieces) out = std::copy_n(piece.data(), piece.bytes(), out);
  return result;
}

template <class Pick>
Tensor stack(const Parts& parts, const Pick& pick) {
  std::vector<Tensor> pieces;
  for (const Weight& part : parts) pieces.push_back(pick(part));
  return stacked(std::move(pieces));
}

// The table with the blocks of `joined` and `width` columns, in its own type or in float32.
Tensor spread(const ScaleTable& table, int64_t channels, const ScaleTable& joined, int64_t width,
              bool keeps_type) {
  const int64_t block = joined.channel_block;
  const Shape shape{ceil_div(channels, block), width};
  if (keeps_type && table.values.shape() == shape && table.channel_block == block &&
      table.group_block == joined.group_block) {
    return table.values;
  }
  Tensor values = Tensor::zeros(keeps_type ? table.values.dtype() : DType::kF32, shape);
  const int64_t size = size_of(values.dtype());
  for (int64_t row = 0; row < shape[0]; ++row) {
    for (int64_t column = 0; column < width; ++column) {
      const int64_t group = column * joined.group_block;
      if (keeps_type) {
        const int64_t entry =
            row * block / table.channel_block * table.values.dim(1) + table.column_of(group);
        std::memcpy(values.mutable_data() + (row * width + column) * size,
                    table.values.data() + entry * size, size);
      } else {
        values.mutable_data<float>()[row * width + column] = table.at(row * block, group);
      }
    }
  }
  return values;
}

ScaleTable join_tables(const Parts& parts, ScaleTable Weight::*member, int64_t channels) {
  const auto some = std::ranges::find_if(parts, [&](const Weight& w) { return bool{w.*member}; });
  if (some == parts.end()) return {};
  const ScaleTable& model = *some.*member;
  bool keeps_type = true;
  bool one_row = true;
  int64_t block = 0;
  int64_t group_block = 0;
  for (const Weight& part : parts) {
    const ScaleTable& table = part.*member;
    if (table && table.divides != model.divides) {
      fail<CannotConcat>(
          "cannot concatenate the layers: one multiplies by a scale that another divides by");
    }
    keeps_type = keeps_type && table && table.values.dtype() == model.values.dtype() &&
                 table.encoding == model.encoding;
    // Single scales stay apart even if they are equal, or the layout would depend on chance.
    one_row = one_row && is_one_row_of_groups(table) && member == &Weight::outer_scale &&
              table.values == model.values;
    if (table.varies_by_group()) group_block = std::gcd(group_block, table.group_block);
    if (table && table.values.dim(0) > 1) block = std::gcd(block, table.channel_block);
    // Only the last part may end inside a block.
    if (&part != &parts.back()) block = std::gcd(block, part.codes.channels);
  }
  ScaleTable joined = model;
  joined.channel_block = one_row ? channels : block;
  if (one_row) return joined;
  if (group_block != 0) joined.group_block = group_block;
  if (!keeps_type) joined.encoding = ScaleEncoding::kNumber;
  const int64_t width = group_block == 0 ? 1 : ceil_div(parts.front().groups, group_block);
  joined.values = stack(parts, [&](const Weight& part) {
    return spread(part.*member, part.codes.channels, joined, width, keeps_type);
  });
  return joined;
}

Tensor zero_point_table(const Weight& weight) {
  if (weight.zero_points) return weight.zero_points;
  if (weight.codes.runs.size() > 1) {
    fail<CannotConcat>("cannot concatenate the layers: only some have a table of zero points");
  }
  Tensor table = Tensor::zeros(DType::kU8, {weight.codes.channels, weight.groups});
  std::fill_n(table.mutable_data<uint8_t>(), table.size(), weight.codes.runs.front().zero_point);
  return table;
}

bool has_groups_in_order(const Weight& weight) {
  const int32_t* group_of = weight.group_of.data<int32_t>();
  return std::is_sorted(group_of, group_of + weight.group_of.size());
}

void join_zero_points(const Parts& parts, Weight& joined) {
  const auto is_uniform = [&](const Weight& part) {
    return !part.zero_points && part.codes.runs == joined.codes.runs;
  };
  if (std::ranges::all_of(parts, is_uniform)) return;
  joined.zero_points = stack(parts, zero_point_table);
  for (CodeRun& run : joined.codes.runs) run.zero_point = 0;
  collapse_uniform_zero_points(joined);
}

Tensor join_biases(const Parts& parts) {
  const auto some = std::ranges::find_if(parts, [](const Weight& w) { return bool{w.bias}; });
  if (some == parts.end()) return {};
  return stack(parts, [&](const Weight& part) {
    return part.bias ? part.bias : Tensor::zeros(some->bias.dtype(), {part.out_features});
  });
}

}  // namespace

Weight generalized(Weight weight, const Weight& other) {
  if (describe_codes(weight.codes) != describe_codes(other.codes)) return weight;
  if (bool{weight.offset} != bool{other.offset}) return weight;
  if (other.zero_points || weight.codes.runs != other.codes.runs) {
    weight.zero_points = zero_point_table(weight);
    for (CodeRun& run : weight.codes.runs) run.zero_point = 0;
  }
  if (!weight.before.permutation &&
      (other.before.permutation || has_groups_in_order(weight) != has_groups_in_order(other))) {
    weight.before.permutation = consecutive_groups(weight.codes.columns(), 1);
  }
  weight.thinned = weight.thinned || other.thinned;
  Tensor& scales = weight.scale.values;
  if (scales && other.scale && scales.dtype() != other.scale.values.dtype() &&
      weight.scale.encoding == ScaleEncoding::kNumber) {
    scales = scales.to_float();
  }
  return weight;
}

Weight concat(std::span<const Weight> parts) {
  if (parts.empty()) fail("cannot concatenate no layers");
  if (parts.size() == 1) return parts.front();
  Parts unpadded;
  Weight joined = parts.front();
  joined.out_features = 0;
  joined.codes.channels = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (const std::string cause = difference(parts[i], parts.front()); !cause.empty()) {
      fail<CannotConcat>("cannot concatenate the layers: compared with layer 0, layer {} {}", i,
                         cause);
    }
    const Weight& part =
        unpadded.emplace_back(shard(parts[i], 0, 0, parts[i].out_features, one_thread()));
    if (part.out_features != part.codes.channels && i + 1 < parts.size()) {
      fail<CannotConcat>(
          "cannot concatenate the layers: layer {} needs its {} outputs padded to {}, so it can "
          "only be the last",
          i, part.out_features, part.codes.channels);
    }
    joined.out_features += part.out_features;
    joined.codes.channels += part.codes.channels;
  }
  if (joined.codes.channels > kMaxFeatures) {
    fail<CannotConcat>("cannot concatenate the layers: {} outputs are above the limit of {}",
                       joined.codes.channels, kMaxFeatures);
  }
  joined.codes.words = stack(unpadded, [](const Weight& part) { return part.codes.words; });
  join_zero_points(unpadded, joined);
  for (const auto member : kScaleTables) {
    joined.*member = join_tables(unpadded, member, joined.codes.channels);
  }
  if (joined.after.scales) {
    joined.after.scales = stack(unpadded, [](const Weight& part) { return part.after.scales; });
  }
  joined.bias = join_biases(unpadded);
  return joined;
}

}  // namespace bitkiln
