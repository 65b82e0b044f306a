#include "core/lowering.hpp"

#include <gtest/gtest.h>

#include <random>

#include "core/error.hpp"
#include "support/random_weight.hpp"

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
    const Lowered lowered = lower(weight, 16 << up_to(3), own_threads());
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

TEST(Validation, RefusesAGroupIndexOutOfRange) {
  Weight weight = random_weight({});
  weight.group_of.mutable_data<int32_t>()[3] = 2;
  EXPECT_THROW(validate(weight), FormatError);
}

}  // namespace
}  // namespace bitkiln
