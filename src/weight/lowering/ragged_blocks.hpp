#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

// Deals items of any sizes out among equal blocks, so that no block has many more than its share.
namespace bitkiln {

struct Portion {
  size_t item;
  int64_t begin;
  int64_t end;
};

// Enough whatever the sizes are, if their sum fits.
int64_t portions_per_block(int64_t items, int64_t blocks);

// The portions of each block. Sizes are positive.
std::vector<std::vector<Portion>> deal_out(const std::vector<int64_t>& sizes, int64_t blocks,
                                           int64_t capacity, int64_t most_portions);

}  // namespace bitkiln
