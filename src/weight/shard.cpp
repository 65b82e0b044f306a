#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/error.hpp"
#include "weight/trellis.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln {
namespace {

constexpr int64_t kChannelsPerCopy = 64;

// Entries that a transform mixes, and so a cut may not part.
struct Grain {
  int64_t size = 1;
  std::string_view cause;

  void include(int64_t block, std::string_view what) {
    if (block == 0 || size % block == 0) return;
    size = std::lcm(size, block);
    cause = what;
  }
};

Grain grain_of(const Weight& weight, int dim) {
  Grain grain;
  grain.include((dim == 0 ? weight.after.hadamard : weight.before.hadamard).block,
                "a Hadamard transform mixes");
  if (dim == 1) grain.include(weight.before.rotations.group, "rotations mix");
  if (is_trellis(weight.codes.element)) {
    grain.include(dim == 0 ? trellis::kTileSide : 128, "trellis codes join");
  }
  return grain;
}

void check_cut(const Grain& grain, int dim, int64_t start, int64_t stop, int64_t size) {
  const char* what = dim == 0 ? "outputs" : "inputs";
  if (start < 0 || start >= stop || stop > size) {
    fail("cannot take {} {} to {}: expected 0 <= start < stop <= {}", what, start, stop, size);
  }
  for (const int64_t cut : {start, stop}) {
    if (cut % grain.size == 0 || cut == size) continue;
    if (grain.size >= size) {
      fail("cannot cut the {} at {}: {} all {} of them, so only 0 to {} works; cut dim {} instead",
           what, cut, grain.cause, size, size, 1 - dim);
    }
    const int64_t below = cut / grain.size * grain.size;
    fail("cannot cut the {} at {}: {} each {} of them; cut at a multiple of {}, such as {} or {}",
         what, cut, grain.cause, grain.size, grain.size, below, std::min(below + grain.size, size));
  }
}

ScaleTable with_values(ScaleTable table, Tensor values, int64_t channel_block) {
  table.values = std::move(values);
  table.channel_block = channel_block;
  return table;
}

ScaleTable channels_of(const ScaleTable& table, int64_t begin, int64_t end) {
  if (!table) return table;
  const int64_t block = table.channel_block;
  if (begin % block == 0 && table.values.dim(0) > 1) {
    return with_values(table, sliced(table.values, 0, begin / block, ceil_div(end, block)), block);
  }
  if (begin / block == (end - 1) / block) {
    return with_values(table, sliced(table.values, 0, begin / block, begin / block + 1),
                       end - begin);
  }
  // The cut is inside a block, so the shard needs finer ones.
  const int64_t finer = std::gcd(begin, block);
  Tensor values =
      Tensor::zeros(table.values.dtype(), {ceil_div(end - begin, finer), table.values.dim(1)});
  const int64_t row_bytes = values.bytes() / values.dim(0);
  for (int64_t row = 0; row < values.dim(0); ++row) {
    std::memcpy(values.mutable_data() + row * row_bytes,
                table.values.data() + (begin + row * finer) / block * row_bytes, row_bytes);
  }
  return with_values(table, values, finer);
}

Weight shard_outputs(Weight weight, int64_t start, int64_t stop, int64_t end) {
  weight.out_features = stop - start;
  weight.codes.channels = end - start;
  for (Tensor* tensor : {&weight.codes.words, &weight.zero_points, &weight.after.scales}) {
    *tensor = sliced(*tensor, 0, start, end);
  }
  for (const auto table : kScaleTables) weight.*table = channels_of(weight.*table, start, end);
  weight.bias = sliced(weight.bias, 0, start, stop);
  return weight;
}

// Entry `outputs[i] / block` of the first axis, for each i.
Tensor gathered(const Tensor& tensor, std::span<const int32_t> outputs, int64_t block = 1) {
  if (!tensor) return tensor;
  Shape shape = tensor.shape();
  shape[0] = std::ssize(outputs);
  Tensor result = Tensor::zeros(tensor.dtype(), shape);
  const int64_t row_bytes = tensor.bytes() / tensor.dim(0);
  std::byte* out = result.mutable_data();
  for (const int32_t output : outputs) {
    out = std::copy_n(tensor.data() + output / block * row_bytes, row_bytes, out);
  }
  return result;
}

// Bits that stay together, by their positions in a row.
struct Stretch {
  int64_t from;
  int64_t to;
  int64_t bits;
};

void copy_bits(const uint32_t* source, Stretch stretch, uint32_t* out) {
  while (stretch.bits > 0) {
    const int64_t count = std::min(stretch.bits, 32 - stretch.to % 32);
    const uint32_t* word = source + stretch.from / 32;
    const int64_t shift = stretch.from % 32;
    const uint64_t window = word[0] | (shift + count > 32 ? uint64_t{word[1]} << 32 : 0);
    out[stretch.to / 32] |= (window >> shift & ((uint64_t{1} << count) - 1)) << stretch.to % 32;
    stretch = {stretch.from + count, stretch.to + count, stretch.bits - count};
  }
}

// `columns` is sorted.
Codes columns_of(const Codes& codes, const std::vector<int32_t>& columns, const Threads& threads) {
  Codes result{codes.element, codes.channels, {}, {}, codes.table};
  std::vector<Stretch> stretches;
  auto column = columns.begin();
  int64_t first_column = 0;
  int64_t first_bit = 0;
  for (const CodeRun& run : codes.runs) {
    CodeRun kept{0, run.bits, run.zero_point};
    const int64_t first_kept_bit = 32 * result.row_words();
    for (; column != columns.end() && *column < first_column + run.columns; ++column) {
      if (kept.columns == 0 || *column != column[-1] + 1) {
        stretches.push_back({first_bit + (*column - first_column) * run.bits,
                             first_kept_bit + kept.columns * run.bits, 0});
      }
      stretches.back().bits += run.bits;
      ++kept.columns;
    }
    if (kept.columns > 0) result.runs.push_back(kept);
    first_column += run.columns;
    first_bit += 32 * run.words();
  }
  result.words = Tensor::outline(DType::kU32, {codes.channels, result.row_words()});
  if (codes.words.data() == nullptr) return result;
  result.words = Tensor::zeros(DType::kU32, result.words.shape());
  threads.for_ranges(codes.channels, kChannelsPerCopy, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint32_t* source = codes.words.data<uint32_t>() + row * codes.words.dim(1);
      uint32_t* out = result.words.mutable_data<uint32_t>() + row * result.words.dim(1);
      for (const Stretch& stretch : stretches) copy_bits(source, stretch, out);
    }
  });
  return result;
}

Codes tile_columns_of(Codes codes, int64_t begin, int64_t end) {
  using trellis::kTileSide;
  const int64_t words = trellis::tile_words(pair_bits(codes.element, codes.runs.front().bits));
  const Tensor tile_rows = codes.words.reinterpret(
      DType::kU32, {codes.channels / kTileSide, codes.columns() / kTileSide * words});
  codes.runs.front().columns = end - begin;
  codes.words = sliced(tile_rows, 1, begin / kTileSide * words, end / kTileSide * words)
                    .reinterpret(DType::kU32, {codes.channels, codes.row_words()});
  return codes;
}

bool has_scattered_groups(const Weight& weight) {
  const int32_t* group_of = weight.group_of.data<int32_t>();
  return weight.groups > 1 && (weight.before.permutation ||
                               !std::is_sorted(group_of, group_of + weight.group_of.size()));
}

// Keeps the columns of the groups in `kept`, which is sorted. Each column is for `block` groups.
// Returns the new size of a block, which is smaller if the cut is inside one.
int64_t keep_columns(Tensor& table, int64_t block, const std::vector<int32_t>& kept) {
  if (!table || table.dim(1) == 1) return block;
  const bool is_range = kept.back() - kept.front() + 1 == std::ssize(kept);
  const int64_t finer = is_range ? std::gcd(int64_t{kept.front()}, block) : 1;
  const int64_t size = size_of(table.dtype());
  Tensor narrower = Tensor::zeros(table.dtype(), {table.dim(0), ceil_div(std::ssize(kept), finer)});
  std::vector<int64_t> offsets;
  for (size_t i = 0; i < kept.size(); i += finer) offsets.push_back(kept[i] / block * size);
  std::byte* out = narrower.mutable_data();
  for (int64_t row = 0; row < table.dim(0); ++row) {
    const std::byte* source = table.data() + row * table.dim(1) * size;
    for (const int64_t offset : offsets) out = std::copy_n(source + offset, size, out);
  }
  table = narrower;
  return finer;
}

// Keeps the groups that `columns` are in, and numbers them afresh. A thinned weight keeps them all,
// so that equal cuts of a stack's experts have equal shapes.
void keep_groups(Weight& weight, const std::vector<int32_t>& columns) {
  std::vector<int32_t> group_of;
  for (const int32_t column : columns) group_of.push_back(weight.group_of.data<int32_t>()[column]);
  if (weight.thinned) {
    weight.group_of = Tensor::of(DType::kI32, group_of);
    return;
  }
  std::vector<int32_t> kept = group_of;
  std::ranges::sort(kept);
  kept.erase(std::unique(kept.begin(), kept.end()), kept.end());
  for (int32_t& group : group_of) {
    group = static_cast<int32_t>(std::ranges::lower_bound(kept, group) - kept.begin());
  }
  weight.group_of = Tensor::of(DType::kI32, group_of);
  if (weight.groups == std::ssize(kept)) return;
  weight.groups = std::ssize(kept);
  keep_columns(weight.zero_points, 1, kept);
  for (const auto member : kScaleTables) {
    ScaleTable& table = weight.*member;
    table.group_block = keep_columns(table.values, table.group_block, kept);
  }
}

Weight shard_inputs(Weight weight, int64_t start, int64_t stop, int64_t end,
                    const Threads& threads) {
  InputTransform& before = weight.before;
  std::vector<int32_t> columns;
  std::vector<int32_t> entries;
  for (int32_t column = 0, count = static_cast<int32_t>(weight.codes.columns()); column < count;
       ++column) {
    const int32_t entry = before.permutation ? before.permutation.data<int32_t>()[column] : column;
    if (entry < start || entry >= end) continue;
    columns.push_back(column);
    entries.push_back(static_cast<int32_t>(entry - start));
  }
  if (before.permutation && is_trellis(weight.codes.element)) {
    fail("cannot cut the inputs of permuted trellis codes; cut dim 0 instead");
  }
  if (stop - start < weight.in_features && has_scattered_groups(weight)) weight.thinned = true;
  weight.in_features = stop - start;
  weight.codes = is_trellis(weight.codes.element) ? tile_columns_of(weight.codes, start, end)
                                                  : columns_of(weight.codes, columns, threads);
  keep_groups(weight, columns);
  before.permutation =
      std::ranges::is_sorted(entries) ? Tensor{} : Tensor::of(DType::kI32, entries);
  before.scales = sliced(before.scales, 0, start, end);
  before.rotations.pairs = sliced(before.rotations.pairs, 1, start, end);
  before.rotations.angles = sliced(before.rotations.angles, 1, start / 2, end / 2);
  if (start != 0) weight.bias = {};
  return weight;
}

}  // namespace

Tensor sliced(const Tensor& tensor, size_t axis, int64_t begin, int64_t end) {
  if (!tensor || (begin == 0 && end == tensor.dim(axis))) return tensor;
  Shape shape = tensor.shape();
  shape[axis] = end - begin;
  if (tensor.data() == nullptr) return Tensor::outline(tensor.dtype(), shape);
  Tensor result = Tensor::zeros(tensor.dtype(), shape);
  const int64_t rows = axis == 0 ? 1 : tensor.dim(0);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t entry = tensor.bytes() / rows / tensor.dim(axis);
    std::memcpy(result.mutable_data() + row * (end - begin) * entry,
                tensor.data() + (row * tensor.dim(axis) + begin) * entry, (end - begin) * entry);
  }
  return result;
}

Codes shard(Codes codes, int dim, int64_t begin, int64_t end, const Threads& threads) {
  if (dim == 0) {
    codes.channels = end - begin;
    codes.words = sliced(codes.words, 0, begin, end);
    return codes;
  }
  if (begin == 0 && end == codes.columns()) return codes;
  if (is_trellis(codes.element)) return tile_columns_of(std::move(codes), begin, end);
  std::vector<int32_t> columns(end - begin);
  std::iota(columns.begin(), columns.end(), static_cast<int32_t>(begin));
  return columns_of(codes, columns, threads);
}

Weight select_outputs(const Weight& weight, std::span<const int32_t> outputs) {
  if (const Grain grain = grain_of(weight, 0); grain.size > 1) {
    fail("cannot reorder the outputs: {} each {} of them", grain.cause, grain.size);
  }
  const auto is_outside = [&](int32_t n) { return n < 0 || n >= weight.out_features; };
  if (outputs.empty() || std::ranges::any_of(outputs, is_outside)) {
    fail("expected one or more of the outputs 0 to {}", weight.out_features - 1);
  }
  Weight part = weight;
  part.out_features = part.codes.channels = std::ssize(outputs);
  for (Tensor* tensor : {&part.codes.words, &part.zero_points, &part.after.scales, &part.bias}) {
    *tensor = gathered(*tensor, outputs);
  }
  for (const auto member : kScaleTables) {
    ScaleTable* table = &(part.*member);
    if (!*table) continue;
    const bool has_one_row = table->values.dim(0) == 1;
    if (!has_one_row) table->values = gathered(table->values, outputs, table->channel_block);
    table->channel_block = has_one_row ? part.out_features : 1;
  }
  return part;
}

Weight shard(const Weight& weight, int dim, int64_t start, int64_t stop, const Threads& threads) {
  if (dim != 0 && dim != 1) fail("dim is {}; expected 0 for the outputs or 1 for the inputs", dim);
  const Grain grain = grain_of(weight, dim);
  check_cut(grain, dim, start, stop, dim == 0 ? weight.out_features : weight.in_features);
  const int64_t end = round_up(stop, grain.size);  // with the padding that a transform needs
  return dim == 0 ? shard_outputs(weight, start, stop, end)
                  : shard_inputs(weight, start, stop, end, threads);
}

}  // namespace bitkiln
