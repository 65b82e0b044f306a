#include "formats/read_shard.hpp"

#include <algorithm>
#include <memory>

#include "base/arithmetic.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln {
namespace {

// No format shuffles codes over more inputs or outputs than this.
constexpr int64_t kShuffleSpan = 128;

// Whether consecutive inputs lie in consecutive entries of the stored tensor, at an even pace.
bool has_even_columns(const Weight& weight, const Tensor& stored) {
  const Codes& codes = weight.codes;
  return !weight.before.permutation && codes.runs.size() == 1 &&
         8 * stored.bytes() == codes.channels * codes.columns() * codes.runs.front().bits;
}

StoredTensor narrowed(const StoredTensor& stored, size_t axis, int64_t begin, int64_t end) {
  stored.check_unchanged();
  const Tensor& outline = stored.outline;
  // As bytes, since a view of misaligned elements would copy them all.
  const Shape shape{outline.dim(0), outline.dim(1),
                    outline.bytes() / outline.dim(0) / outline.dim(1)};
  const auto bytes = std::make_shared<const Tensor>(
      sliced(Tensor::view(DType::kU8, shape, stored.data, stored.owner), axis, begin, end));
  return {sliced(outline, axis, begin, end), bytes->data(), bytes};
}

}  // namespace

Weight read_shard(const Reader& reader, const Module& module, Weight whole,
                  const Threads& threads) {
  const auto [dim, start, stop] = module.options.cut.value_or(Cut{});
  Weight part = shard(whole, dim, start, stop, threads);
  if (module.options.without_codes) return part;

  if (reader.find_codes == nullptr ||
      (dim == 1 && !has_even_columns(whole, module.outline(reader.find_codes(module).tensor)))) {
    whole.codes.words = reader.read_codes(module, whole.codes, threads);
    return shard(whole, dim, start, stop, threads);
  }

  const CodePlace place = reader.find_codes(module);
  const Tensor& stored = module.outline(place.tensor);
  const auto extent = [dim = dim](const Codes& codes) {
    return dim == 0 ? codes.channels : codes.columns();
  };
  const int64_t size = extent(whole.codes);
  const int64_t end = start + extent(part.codes);  // with any padding
  const int64_t first = start / kShuffleSpan * kShuffleSpan;
  const int64_t last = std::min(round_up(end, kShuffleSpan), size);
  const size_t axis = dim == 0 ? place.channel_axis : 1 - place.channel_axis;

  Module window = module;
  StoredTensor& tensor = window.tensors.find(place.tensor)->second;
  tensor = narrowed(tensor, axis, first * stored.dim(axis) / size, last * stored.dim(axis) / size);
  Codes codes = shard(whole.codes, dim, first, last, threads);
  codes.words = reader.read_codes(window, codes, threads);
  part.codes = shard(codes, dim, start - first, end - first, threads);
  return part;
}

}  // namespace bitkiln
