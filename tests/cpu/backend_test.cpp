#include <gmock/gmock.h>

#include <cstdlib>
#include <cstring>

#include "base/error.hpp"
#include "cpu/cpu_layer.hpp"
#include "support/random_weight.hpp"

namespace bitkiln::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Claims any number of threads, and runs their tasks backwards on one.
class PretendThreads final : public Threads {
 public:
  explicit PretendThreads(int count) : count_(count) {}
  int count() const override { return count_; }
  void run(int64_t tasks, Task task, const void* context) const override {
    while (tasks > 0) task(context, --tasks);
  }

 private:
  int count_;
};

BITKILN_ON_EACH_ISA(Backends);

TEST_P(Backends, ThreadsDoNotChangeTheBits) {
  const CpuLayer layer = pack(random_weight({1024, 700, 4, 128, false}));
  for (const int64_t rows : {1, 4, 100}) {
    const Tensor x = random_normal(DType::kBF16, {rows, 1024});
    const Tensor y = layer(x, one_thread());
    EXPECT_TRUE(layer(x, own_threads()) == y);
    for (const int count : {3, 16, 200}) EXPECT_TRUE(layer(x, PretendThreads(count)) == y);
  }
}

TEST_P(Backends, ARowDoesNotDependOnItsNeighbours) {
  for (const int bits : {3, 4, 8}) {
    const Weight weight = random_weight({4096, 128, bits, 128, false});
    for (const Activations activations : {Activations::kExact, Activations::kInt8}) {
      const CpuLayer layer = pack(weight, {activations, true});
      for (const DType dtype : {DType::kF32, DType::kBF16}) {
        const Tensor x = random_normal(dtype, {300, 4096});
        const Tensor alone = layer(rows_of(x, 150, 1));
        for (const int64_t rows : {2, 4, 17, 64, 300}) {
          EXPECT_TRUE(rows_of(layer(rows_of(x, 150 - rows / 2, rows)), rows / 2, 1) == alone)
              << layer.backend().explain(rows, dtype, 0);
        }
      }
    }
  }
}

TEST_P(Backends, PackedBytesDependOnTheWeightAlone) {
  const Weight weight = random_weight({300, 70, 3, 32, false});
  EXPECT_TRUE(pack(weight, {Activations::kInt8}).packed() ==
              CpuLayer(weight, cpu::supported_isas().front()).packed());
}

TEST_P(Backends, ExplainNamesTheInstructionSetAndTheKernel) {
  const CpuLayer layer = pack(random_weight({}));
  EXPECT_THAT(layer.backend().explain(1, DType::kF32, 0),
              AllOf(HasSubstr(std::string(cpu::name_of(GetParam()))), HasSubstr("in registers")));
  EXPECT_THAT(layer.backend().explain(64, DType::kF32, 0), HasSubstr("a panel at a time"));
}

TEST_P(Backends, Fp8ActivationsAreRefusedByName) {
  EXPECT_THAT([] { pack(random_weight({}), {Activations::kFp8}); },
              ThrowsMessage<Error>(HasSubstr("\"fp8\"")));
}

TEST(CpuLayout, IsWithinFivePercentOfACheckpoint) {
  for (const int bits : {2, 3, 4, 8}) {
    for (const int group_size : {32, 128}) {
      const Weight weight = random_weight({4096, 1024, bits, group_size, false});
      const double checkpoint = 4096.0 * 1024 / 8 * (bits + (16.0 + bits) / group_size);
      EXPECT_LE(CpuLayer(weight, cpu::chosen_isa()).packed().bytes(), 1.05 * checkpoint);
    }
  }
}

class IsaVariable : public ::testing::Test {
 protected:
  static constexpr const char* kName = "BITKILN_CPU_ISA";

  static cpu::Isa chosen_with(std::string_view value) {
    setenv(kName, std::string(value).c_str(), 1);
    return cpu::chosen_isa();
  }

  void TearDown() override { setenv(kName, original_.c_str(), 1); }

 private:
  std::string original_ = environment(kName);
};

TEST_F(IsaVariable, ChoosesAnySupportedSetAndRefusesTheRest) {
  for (const cpu::Isa isa : cpu::built_isas()) {
    if (std::ranges::count(cpu::supported_isas(), isa) != 0) {
      EXPECT_EQ(chosen_with(cpu::name_of(isa)), isa);
    } else {
      EXPECT_THAT([&] { chosen_with(cpu::name_of(isa)); },
                  ThrowsMessage<Error>(HasSubstr("this CPU lacks")));
    }
  }
  EXPECT_THAT(cpu::supported_isas(), ::testing::Contains(chosen_with("")));
  EXPECT_THAT([] { chosen_with("sse9"); }, ThrowsMessage<Error>(HasSubstr("'sse9'; expected")));
}

}  // namespace
}  // namespace bitkiln::testing
