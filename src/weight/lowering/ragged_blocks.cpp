#include "weight/lowering/ragged_blocks.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "base/error.hpp"

namespace bitkiln {
namespace {

int64_t length_of(const Portion& portion) { return portion.end - portion.begin; }

// The first `count` neighbours that fill a block, or else the last. As `left` is sorted by size,
// all of them but one then fit whole, unless no item is small enough to be a worry.
size_t first_window(const std::vector<Portion>& left, size_t count, int64_t capacity) {
  int64_t sum = 0;
  size_t first = 0;
  for (size_t i = 0; i < count; ++i) sum += length_of(left[i]);
  for (; sum < capacity && first + count < left.size(); ++first) {
    sum += length_of(left[first + count]) - length_of(left[first]);
  }
  return first;
}

}  // namespace

// Each block finishes all of its items but one, and the last block that too.
int64_t portions_per_block(int64_t items, int64_t blocks) {
  return ceil_div(items - 1, blocks) + 1;
}

std::vector<std::vector<Portion>> deal_out(const std::vector<int64_t>& sizes, int64_t blocks,
                                           int64_t capacity, int64_t most_portions) {
  std::vector<Portion> left;
  left.reserve(sizes.size());
  for (size_t item = 0; item < sizes.size(); ++item) left.push_back({item, 0, sizes[item]});
  std::ranges::stable_sort(left, {}, length_of);

  std::vector<std::vector<Portion>> dealt(blocks);
  for (std::vector<Portion>& block : dealt) {
    const int64_t count = std::min(most_portions, std::ssize(left));
    const auto first = left.begin() + static_cast<ptrdiff_t>(first_window(left, count, capacity));
    auto next = first;
    for (int64_t room = capacity; room > 0 && next < first + count; ++next) {
      block.push_back({next->item, next->begin, std::min(next->end, next->begin + room)});
      room -= length_of(block.back());
    }
    if (next == first) break;
    const Portion rest{block.back().item, block.back().end, next[-1].end};
    left.erase(first, next);
    if (length_of(rest) > 0) {
      left.insert(std::ranges::lower_bound(left, length_of(rest), {}, length_of), rest);
    }
  }
  if (!left.empty()) fail("{} groups do not fit in {} ragged blocks", sizes.size(), blocks);
  return dealt;
}

}  // namespace bitkiln
