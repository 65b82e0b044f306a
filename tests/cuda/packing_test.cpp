#include <gtest/gtest.h>

#include "cuda/gpu_layer.hpp"
#include "support/random_weight.hpp"
#include "support/thinned_weights.hpp"
#include "support/vectors.hpp"

namespace bitkiln::testing {
namespace {

void expect_round_trip(Weight weight) {
  const GpuPacking packing(weight);
  const std::byte* bytes = packing.bytes.data();
  const Matrix matrix =
      packing.backend->unpack(bytes + packing.blueprint.matrix_offset, own_threads());
  weight.bias = {};
  EXPECT_TRUE(raise(packing.blueprint, bytes, matrix, own_threads()) == weight)
      << packing.blueprint.key();
}

TEST(GpuPacking, EveryGoldenLayerUnpacksExactly) {
  for (const std::string& name : layer_vectors()) expect_round_trip(load_layer_vector(name).weight);
}

TEST(GpuPacking, EveryWidthAndGroupUnpacksExactly) {
  for (int bits = 1; bits <= 8; ++bits) {
    for (const int group_size : {7, 16, 32, 64, 128, 1000}) {
      expect_round_trip(random_weight({333, 70, bits, group_size, bits % 2 == 0, bits % 3 == 0}));
    }
  }
}

TEST(GpuPacking, RaggedLayersUnpackExactly) {
  for (const Weight& weight : thinned_weights()) {
    const Matrix matrix =
        lower(weight, cuda::kSlotMultiple, own_threads(), cuda::kRaggedGrain).matrix;
    ASSERT_TRUE(matrix.format.is_ragged());
    const GpuPacking packing(weight);
    const std::byte* bytes = packing.bytes.data() + packing.blueprint.matrix_offset;
    EXPECT_TRUE(packing.backend->unpack(bytes, own_threads()) == matrix);
  }
}

TEST(GpuPacking, TakesLittleMoreThanTheCheckpoint) {
  constexpr int64_t kIn = 4096;
  constexpr int64_t kOut = 256;
  for (const int bits : {2, 3, 4, 8}) {
    for (const int group_size : {32, 128}) {
      const int64_t checkpoint = kOut * (kIn * bits + kIn / group_size * (16 + bits)) / 8;
      EXPECT_LE(GpuPacking(random_weight({kIn, kOut, bits, group_size, false})).bytes.size(),
                checkpoint * 105 / 100)
          << bits << " bits, groups of " << group_size;
    }
  }
}

}  // namespace
}  // namespace bitkiln::testing
