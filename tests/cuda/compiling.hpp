#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "base/text.hpp"
#include "base/threads.hpp"
#include "cuda/runtime/kernel.hpp"
#include "jit/nvrtc_library.hpp"

namespace bitkiln::testing {

// For tests that compile kernels with NVRTC, which needs no GPU. `./run test-nvrtc` runs them again
// with an earlier release, and sets BITKILN_TEST_NVRTC to its version.
class Compiles : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (const std::string wanted = environment("BITKILN_TEST_NVRTC"); !wanted.empty()) {
      ASSERT_EQ(jit::cuda_version_text(jit::nvrtc_version()), wanted);
    }
    try {
      jit::nvrtc_version();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static void expect_clean(const cuda::KernelSource& source, const cuda::Device& device) {
    const jit::NvrtcLibrary& nvrtc = jit::nvrtc_library(0);
    if (std::ranges::count(nvrtc.capabilities, device.capability) == 0)
      GTEST_SKIP() << nvrtc.path << " does not list " << device.arch();
    const jit::Cubin cubin = cuda::compile(source, device, 0);
    EXPECT_FALSE(cubin.image.empty());
    EXPECT_NE(cubin.report.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos)
        << source.text << cubin.report;
    EXPECT_EQ(cubin.report.find("Performance Loss"), std::string::npos)
        << source.text << cubin.report;
  }

  static void expect_all_clean(const std::vector<cuda::KernelSource>& sources,
                               const cuda::Device& device) {
    own_threads().for_each(std::ssize(sources),
                           [&](int64_t i) { expect_clean(sources[i], device); });
  }
};

}  // namespace bitkiln::testing
