#include "jit/nvrtc.hpp"

#include <array>
#include <future>
#include <thread>

#include "builder/process.hpp"
#include "jit/nvrtc_library.hpp"
#include "support/cache_fixture.hpp"

namespace bitkiln::jit {
namespace {

constexpr const char* kCompiled = "compiled by the stand-in";
constexpr const char* kCached = "cached by the stand-in";

using Variables = decltype(Command::variables);

// What a new process says after asking for a kernel; by default it has the stand-in NVRTC.
std::string client(Variables variables = {}, const Progress& progress = Progress()) {
  variables.emplace("NVRTC_DIRECTORY", STAND_IN_NVRTC_DIRECTORY);
  return run({{KERNEL_CLIENT}, variables}, progress).output;
}

using KernelCache = WithCache;

TEST_F(KernelCache, AHitLoadsNoCompiler) {
  EXPECT_EQ(client(), kCompiled);
  EXPECT_EQ(client(), kCached);
  EXPECT_TRUE(has(client({{"BITKILN_LOG", "1"}}), "cache hit: one for sm_80"));
}

TEST_F(KernelCache, AKilledBuilderHoldsNobodyUp) {
  Progress victim;
  auto killed = std::async(std::launch::async, [&] {
    return failure_of([&] { client({{"STAND_IN_MILLISECONDS", "60000"}}, victim); });
  });
  const fs::path locks = cache() / "store-v1/locks";
  while (children(locks).empty() &&
         killed.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
  }
  victim.cancel();  // by SIGKILL
  ASSERT_TRUE(has(killed.get(), "cancelled"));
  ASSERT_EQ(children(locks).size(), 1);
  EXPECT_TRUE(FileLock::try_take(children(locks)[0], FileLock::Kind::kExclusive).has_value());
  EXPECT_EQ(client(), kCompiled);
  EXPECT_TRUE(children(locks).empty());
}

TEST_F(KernelCache, ACrowdCompilesOnce) {
  std::array<std::future<std::string>, 8> crowd;
  for (auto& member : crowd) {
    member = std::async(std::launch::async, [] {
      return client({{"STAND_IN_MILLISECONDS", "300"}});
    });
  }
  std::map<std::string, int> answers;
  for (auto& member : crowd) ++answers[member.get()];
  EXPECT_EQ(answers, (std::map<std::string, int>{{kCompiled, 1}, {kCached, 7}}));
  EXPECT_EQ(client(), kCached);
}

TEST_F(KernelCache, ARefusedRenameOrAFullDiskCostsOnlyTime) {
  EXPECT_EQ(client({{"FAULT", "lagging"}}), kCompiled);
  const std::string on_a_full_disk = client({{"FAULT", "full"}});
  EXPECT_TRUE(has(on_a_full_disk, "No space left"));
  EXPECT_TRUE(has(on_a_full_disk, kCompiled));
  EXPECT_TRUE(Store().list().empty());
  EXPECT_EQ(client(), kCompiled);
  EXPECT_TRUE(children(cache() / "store-v1/drafts").empty());
}

TEST_F(KernelCache, AReadOnlyCacheIsUsedWithoutWrites) {
  ASSERT_EQ(client(), kCompiled);
  set_writable(directory(), false);
  const auto before = snapshot();
  EXPECT_EQ(client({{"BITKILN_CACHE_ONLY", "1"}}), kCached);
  EXPECT_EQ(snapshot(), before);
}

TEST_F(KernelCache, WithNothingWritableItCompilesInMemory) {
  set_writable(directory(), false);
  EXPECT_EQ(client({{"BITKILN_CACHE_DIR", {}},
                    {"XDG_CACHE_HOME", {}},
                    {"HOME", directory()},
                    {"TMPDIR", directory()}}),
            kCompiled);
  EXPECT_TRUE(snapshot().empty());
}

TEST_F(KernelCache, AnExplicitLocationWins) {
  EXPECT_EQ(client({{"XDG_CACHE_HOME", directory() / "xdg"}}), kCompiled);
  EXPECT_EQ(children(directory()), std::vector{cache()});
  EXPECT_EQ(client({{"XDG_CACHE_HOME", directory() / "xdg"}, {"BITKILN_CACHE_DIR", ""}}),
            kCompiled);
  EXPECT_EQ(Store(directory() / "xdg/bitkiln").list().size(), 1);
}

TEST_F(KernelCache, AMissCanBeAnError) {
  EXPECT_TRUE(has(client({{"BITKILN_CACHE_ONLY", "yes"}}), "one for sm_80 is not in the cache"));
}

TEST_F(KernelCache, ACacheThatOthersCanWriteIsLeftOut) {
  ASSERT_EQ(client(), kCompiled);
  fs::permissions(cache(), fs::perms::all);
  const std::string answer = client();
  EXPECT_TRUE(has(answer, "BITKILN_CACHE_TRUST"));
  EXPECT_TRUE(has(answer, kCompiled));
  EXPECT_EQ(client({{"BITKILN_CACHE_TRUST", "1"}}), kCached);
}

TEST_F(KernelCache, TheDriverMayBeOlderThanTheCompilerWithinAMajorVersion) {
  EXPECT_EQ(client({{"DRIVER_VERSION", "12080"}}), kCompiled);
  EXPECT_EQ(client({{"DRIVER_VERSION", "13000"}}), kCached);
  const std::string refusal = client({{"DRIVER_VERSION", "11080"}});
  EXPECT_TRUE(has(refusal, "CUDA 11.8"));
  EXPECT_TRUE(has(refusal, "NVRTC 12.9"));
}

// The stand-ins of these versions are offered in turn, to a driver that rules out NVRTC 13.
std::string compiled_for(const std::string& arch, const char* first, const char* second) {
  const fs::path stand_ins = fs::path(STAND_IN_NVRTC_DIRECTORY).parent_path();
  return client({{"ARCH", arch},
                 {"DRIVER_VERSION", "12090"},
                 {"NVRTC_DIRECTORY", stand_ins / first},
                 {"SECOND_NVRTC_DIRECTORY", stand_ins / second}});
}

using ChoiceOfNvrtc = WithCache;

TEST_F(ChoiceOfNvrtc, IsTheFirstThatListsTheArchitecture) {
  EXPECT_EQ(compiled_for("sm_90a", "12.6", "12.9"), "12.6 for sm_90a");
  EXPECT_EQ(compiled_for("sm_120", "12.6", "12.8"), "12.8 for sm_120");
  EXPECT_EQ(compiled_for("sm_103", "12.8", "12.9"), "12.9 for sm_103");
}

TEST_F(ChoiceOfNvrtc, FallsBackToTheFirstArchitectureOfTheMajorVersion) {
  EXPECT_EQ(compiled_for("sm_109", "12.6", "12.8"), "12.8 for sm_100");
  if (failure_of([] { nvrtc_version(12090); }) == "no failure")
    GTEST_SKIP() << "this machine's own NVRTC 12 may list sm_103 and sm_121";
  EXPECT_EQ(compiled_for("sm_103", "12.6", "12.8"), "12.8 for sm_100");
  EXPECT_EQ(compiled_for("sm_121", "12.6", "12.8"), "12.8 for sm_120");
}

TEST_F(ChoiceOfNvrtc, NamesThoseFoundIfNoneWillDo) {
  for (const std::string arch : {"sm_110", "sm_109a"}) {
    const std::string refusal = compiled_for(arch, "12.6", "12.8");
    EXPECT_TRUE(has(refusal, "compiles for " + arch));
    EXPECT_TRUE(has(refusal, "NVRTC 12.6"));
    EXPECT_TRUE(has(refusal, "NVRTC 12.8"));
  }
  EXPECT_TRUE(has(compiled_for("compute_80", "12.6", "12.8"), "not a real GPU architecture"));
}

class RealNvrtc : public WithCache {
 protected:
  void SetUp() override {
    WithCache::SetUp();
    const std::string failure = failure_of([] { nvrtc_version(); });
    if (failure != "no failure") GTEST_SKIP() << failure;
  }

  static std::string home() { return fs::path(nvrtc_library(0).path).parent_path(); }
};

TEST_F(RealNvrtc, CompilesWithHeadersAndKeepsTheReport) {
  std::array<SourceFile, 1> headers = {{{"dir/value.cuh", "consteval int value() { return 1; }"}}};
  CubinRequest request{"k",
                       "#include \"dir/value.cuh\"\n__global__ void k(int* x) { *x = value(); }",
                       headers, "sm_90a"};
  const Cubin first = compile_cubin(request);
  const Cubin second = compile_cubin(request);
  EXPECT_FALSE(first.from_cache);
  EXPECT_TRUE(second.from_cache);
  EXPECT_EQ(second.image, first.image);
  EXPECT_TRUE(has(second.report, "0 bytes spill stores"));

  headers[0].text = "consteval int value() { return 2; }";
  EXPECT_NE(compile_cubin(request).image, first.image);
  request.arch = "sm_80";
  EXPECT_FALSE(compile_cubin(request).from_cache);
}

TEST_F(RealNvrtc, AnErrorCarriesTheCompilersMessage) {
  const std::string message = failure_of([] {
    compile_cubin({"k", "int x = nope;", {}, "sm_80"});
  });
  EXPECT_TRUE(has(message, "\"nope\" is undefined"));
  EXPECT_TRUE(has(failure_of([] { compile_cubin({"k", "", {}, "sm_1"}); }), "for sm_1"));
  EXPECT_TRUE(Store().list().empty());
}

TEST_F(RealNvrtc, AnOldToolkitDoesNotWinOverTheGivenDirectory) {
  EXPECT_EQ(client({{"NVRTC_DIRECTORY", home()},
                    {"LD_LIBRARY_PATH", STAND_IN_NVRTC_DIRECTORY},
                    {"PATH", ""}}),
            "compiled by NVRTC");
}

TEST_F(RealNvrtc, ACachedCubinTooNewForTheDriverIsPassedOver) {
  if (nvrtc_version() < 13000) GTEST_SKIP() << "needs NVRTC 13";
  ASSERT_EQ(client({{"NVRTC_DIRECTORY", home()}}), "compiled by NVRTC");
  EXPECT_EQ(client({{"DRIVER_VERSION", "12080"}}), kCompiled);
}

}  // namespace
}  // namespace bitkiln::jit
