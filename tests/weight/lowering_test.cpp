#include "weight/lowering/lowering.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <utility>

#include "base/error.hpp"
#include "support/random_weight.hpp"
#include "support/thinned_weights.hpp"
#include "weight/archive.hpp"
#include "weight/lowering/ragged_blocks.hpp"
#include "weight/weight_ops.hpp"

namespace bitkiln {
namespace {

using testing::random_weight;

TEST(Lowering, RaiseUndoesLowerForAnyShape) {
  std::mt19937 random(7);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int seed = 0; seed < 300; ++seed) {
    const Weight weight = random_weight({.in_features = up_to(700),
                                         .out_features = up_to(20),
                                         .bits = up_to(8),
                                         .group_size = seed % 2 == 0 ? up_to(300) : 8 << up_to(5),
                                         .symmetric = up_to(2) == 1,
                                         .act_order = up_to(2) == 1},
                                        seed);
    const Lowered lowered = lower(weight, 16 << up_to(3), own_threads(), seed % 3);
    ASSERT_EQ(raise(lowered.blueprint, lowered.side_tables.data(), lowered.matrix, own_threads()),
              weight)
        << lowered.blueprint.key();
  }
}

TEST(Lowering, ActOrderCostsAGatherAndNoPadding) {
  const Blueprint blueprint =
      blueprint_of(random_weight({.in_features = 512, .group_size = 32, .act_order = true}), 128);
  EXPECT_TRUE(blueprint.source_of_slot);
  EXPECT_EQ(blueprint.matrix.segments, (std::vector<Segment>{{512, 4, 32, 8}}));
}

TEST(Lowering, AShortLastGroupIsPaddedInPlace) {
  const Blueprint blueprint = blueprint_of(random_weight({.in_features = 10944}), 128);
  EXPECT_FALSE(blueprint.source_of_slot);
  EXPECT_EQ(blueprint.matrix.segments, (std::vector<Segment>{{11008, 4, 128, 8}}));
}

TEST(Lowering, ChannelScalesLeaveTheMatrix) {
  const Blueprint blueprint = blueprint_of(random_weight({.group_size = 256}), 128);
  EXPECT_EQ(blueprint.matrix.scales, ScaleKind::kNone);
  EXPECT_TRUE(blueprint.channel_factors);
}

TEST(Lowering, KeysTellLayoutsApartButNotNumbers) {
  const auto key = [](const testing::IntegerWeightSpec& spec, int seed) {
    return blueprint_of(random_weight(spec, seed), 128).key();
  };
  EXPECT_EQ(key({.act_order = true}, 1), key({.act_order = true}, 2));
  EXPECT_NE(key({.act_order = true}, 1), key({}, 1));
  EXPECT_NE(key({.symmetric = false}, 1), key({}, 1));
}

TEST(Lowering, AnEighthOfActOrderIsNotPadded) {
  const Weight part = testing::thinned_weight({8192, 16, 4, 32}, 8);
  // Each of the 256 groups once, and a group that is split once more in each block.
  EXPECT_EQ(blueprint_of(part, 32, 1).matrix.segments,
            (std::vector<Segment>{{1024, 4, 128, 8, 33}}));
  EXPECT_GT(blueprint_of(part, 32).matrix.slots(), 3 * 1024);
}

TEST(Lowering, ACutInsideOneGroupIsPadded) {
  const Weight part = shard(random_weight({29568, 16}), 1, 3696, 7392, one_thread());
  EXPECT_FALSE(blueprint_of(part, 128, 2).matrix.is_ragged());
}

TEST(Lowering, EqualCutsOfExpertsShareALayoutEvenAfterSaving) {
  for (const int64_t columns : {256, 768}) {
    for (const int64_t group_size : {32, 128}) {
      const auto key = [&](int seed) {
        const Tensor bytes = archive(testing::thinned_weight({columns, 1, 4, group_size}, 8, seed));
        return blueprint_of(unarchive({bytes.data(), static_cast<size_t>(bytes.size())}), 128, 2)
            .key();
      };
      for (int seed = 1; seed < 100; ++seed) ASSERT_EQ(key(seed), key(0));
    }
  }
}

TEST(RaggedBlocks, HoldItemsOfAnySizes) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 5000; ++trial) {
    std::vector<int64_t> sizes(1 + random() % 60);
    const int64_t rarity = 1 + trial % 20;
    for (int64_t& size : sizes)
      size = 1 + static_cast<int64_t>(random() % (random() % rarity == 0 ? 300 : 6));
    const int64_t blocks = ceil_div(std::reduce(sizes.begin(), sizes.end()), 32);
    const int64_t most = portions_per_block(std::ssize(sizes), blocks);
    std::vector<int64_t> dealt(sizes.size());
    for (const std::vector<Portion>& block : deal_out(sizes, blocks, 32, most)) {
      int64_t filled = 0;
      for (const auto [item, begin, end] : block) {
        ASSERT_EQ(std::exchange(dealt[item], end), begin);
        filled += end - begin;
      }
      ASSERT_TRUE(filled <= 32 && std::ssize(block) <= most);
    }
    ASSERT_EQ(dealt, sizes);
  }
}

TEST(Validation, RefusesTheCodesThatCondensingWouldLose) {
  for (const auto& [element, code] :
       {std::pair{Element::kBinary, 1U}, {Element::kBinary, 3U}, {Element::kTernary, 3U}}) {
    Weight weight = testing::random_weight_of(element, {256, 16, 2});
    weight.codes.words.mutable_data<uint32_t>()[255] = code << 30;
    EXPECT_THROW(validate(weight), FormatError) << name_of(element) << " code " << code;
  }
}

TEST(Validation, RefusesAGroupIndexOutOfRange) {
  Weight weight = random_weight({});
  weight.group_of.mutable_data<int32_t>()[3] = 2;
  EXPECT_THROW(validate(weight), FormatError);
}

}  // namespace
}  // namespace bitkiln
