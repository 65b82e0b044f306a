// What the library asks of the driver, seen through a stand-in.

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/text.hpp"
#include "cuda/runtime/kernel.hpp"
#include "stand_in_driver.hpp"
#include "support/temporary_directory.hpp"

namespace bitkiln::cuda {
namespace {

using testing::Context;
using testing::context_stack;
using testing::stand_in_driver;

class Driver : public ::testing::Test {
 protected:
  void SetUp() override {
    ::setenv("BITKILN_CACHE_DIR", cache_.path().c_str(), 1);
    jit::add_nvrtc_directory(STAND_IN_NVRTC_DIRECTORY);
    stand_in_driver() = {};
    context_stack().clear();
  }

  static const Kernel& new_kernel(int device) {
    static int count = 0;
    return Kernel::of({"entry", "a kernel", text("// {}", ++count)}, device);
  }

  static const Context& launch(const Kernel& kernel, int device, const Launch& launch = {}) {
    const OnDevice on_device(device);
    kernel.launch(launch, nullptr);
    return *stand_in_driver().launches.back();
  }

 private:
  testing::TemporaryDirectory cache_;
};

TEST_F(Driver, TheCallersContextIsKept) {
  Context own{.device = 1};
  context_stack() = {&own};
  const std::vector kernels{&new_kernel(1), &new_kernel(1), &new_kernel(1)};
  Kernel::load_all(kernels);
  EXPECT_EQ(&launch(*kernels[0], 1), &own);
  EXPECT_EQ(&launch(new_kernel(1), 1), &own);
  EXPECT_EQ(stand_in_driver().loads, std::vector<const Context*>(4, &own));
  EXPECT_EQ(stand_in_driver().primary_contexts_retained, 0);
  EXPECT_EQ(context_stack(), std::vector{&own});
}

TEST_F(Driver, WithoutAContextOnTheDeviceThePrimaryOneIsBorrowed) {
  Context elsewhere{.device = 1};
  for (const std::vector<Context*>& stack : {std::vector<Context*>{}, {&elsewhere}}) {
    context_stack() = stack;
    const Context& used = launch(new_kernel(0), 0);
    EXPECT_TRUE(used.is_primary);
    EXPECT_EQ(used.device, 0);
    EXPECT_EQ(context_stack(), stack);
  }
}

TEST_F(Driver, OneKernelServesEveryContextOfItsDevice) {
  const Kernel& kernel = new_kernel(0);
  EXPECT_TRUE(launch(kernel, 0).is_primary);
  Context own;
  context_stack() = {&own};
  EXPECT_EQ(&launch(kernel, 0), &own);
}

TEST_F(Driver, PdlUnderCaptureNeedsADriverThatHasIt) {
  const Kernel& kernel = new_kernel(0);
  const auto has_pdl = [&](int version, bool is_capturing, bool overlaps) {
    stand_in_driver().version = version;
    stand_in_driver().is_capturing = is_capturing;
    launch(kernel, 0, {.overlaps_previous = overlaps});
    return stand_in_driver().last_launch_had_pdl;
  };
  EXPECT_FALSE(has_pdl(12020, true, true));
  EXPECT_TRUE(has_pdl(12020, false, true));
  EXPECT_TRUE(has_pdl(12030, true, true));
  EXPECT_FALSE(has_pdl(13000, false, false));
}

}  // namespace
}  // namespace bitkiln::cuda
