#include "base/dtype.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace bitkiln {
namespace {

TEST(Half, EveryValueSurvivesAndEveryTieGoesToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const float value = half_to_float(bits);
    const float tie = (value + half_to_float(bits + 1)) / 2;
    ASSERT_EQ(float_to_half(value), bits);
    ASSERT_EQ(float_to_half(-value), bits | 0x8000);
    ASSERT_EQ(float_to_half(tie), bits + bits % 2);
    ASSERT_EQ(float_to_half(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(float_to_half(std::nextafter(tie, INFINITY)), bits + 1);
  }
}

TEST(Half, EndsOfTheRange) {
  EXPECT_EQ(half_to_float(1), 0x1p-24F);
  EXPECT_EQ(round_to_half(65519.0F), 65504.0F);
  EXPECT_EQ(round_to_half(65520.0F), INFINITY);
  EXPECT_TRUE(std::isnan(round_to_half(NAN)));
}

TEST(Bfloat, TiesGoToEven) {
  EXPECT_EQ(bfloat_to_float(float_to_bfloat(257.0F)), 256.0F);
  EXPECT_EQ(bfloat_to_float(float_to_bfloat(259.0F)), 260.0F);
  EXPECT_TRUE(std::isnan(bfloat_to_float(float_to_bfloat(NAN))));
}

}  // namespace
}  // namespace bitkiln
