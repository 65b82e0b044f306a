#include "weight/archive.hpp"
#include "formats/containers/safetensors.hpp"
#include "support/assertions.hpp"

namespace bitkiln::testing {
namespace {

std::span<const std::byte> bytes_of(const Tensor& tensor) {
  return {tensor.data(), static_cast<size_t>(tensor.bytes())};
}

// Each tensor is an old archive of the golden vector that it is named after. Users hold such bytes,
// so the files are never written again.
void expect_archives_open(std::string_view file, size_t count) {
  const Safetensors stored = open_safetensors(test_data(file));
  ASSERT_EQ(stored.tensors.size(), count);
  for (const auto& [name, bytes] : stored.tensors) {
    const LayerVector vector = load_layer_vector(name);
    const Weight weight = unarchive(bytes_of(bytes.load()));
    EXPECT_TRUE(dense_of(weight) == dense_of(vector.weight)) << name;
    EXPECT_TRUE(reference_multiply(weight, vector.x, one_thread()) ==
                reference_multiply(vector.weight, vector.x, one_thread()))
        << name;
  }
}

TEST(Archive, ReadsVersion1) { expect_archives_open("archives-v1.safetensors", 7); }
TEST(Archive, ReadsVersion2) { expect_archives_open("archives-v2.safetensors", 3); }

TEST(Archive, RefusesOtherBytes) {
  Tensor bytes = archive(load_layer_vector("gptq/v2_b2_g16").weight);
  for (int64_t size = 0; size < bytes.size(); ++size) {
    ASSERT_TRUE(
        refuses([&] { unarchive(bytes_of(bytes).first(size)); }, {"stored bitkiln weight"}));
  }
  bytes.mutable_data<int64_t>()[2] = 65;
  EXPECT_TRUE(refuses([&] { unarchive(bytes_of(bytes)); }, {"in_features is 65"}));
  bytes.mutable_data<int64_t>()[1] = 4;
  EXPECT_TRUE(refuses([&] { unarchive(bytes_of(bytes)); }, {"version 4", "upgrade"}));
}

}  // namespace
}  // namespace bitkiln::testing
