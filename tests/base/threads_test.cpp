#include "base/threads.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/error.hpp"

namespace bitkiln {
namespace {

bool sums_correctly() {
  std::atomic<int64_t> sum = 0;
  own_threads().for_each(1000, [&](int64_t i) { sum += i; });
  return sum == 499500;
}

TEST(OwnThreads, ServesNestedAndConcurrentCallers) {
  std::atomic<int> right = 0;
  const auto call = [&] {
    own_threads().for_each(50, [&](int64_t) { right += sums_correctly(); });
  };
  std::thread other(call);
  call();
  other.join();
  EXPECT_EQ(right, 100);
}

TEST(OwnThreads, RethrowsAndStaysUsable) {
  const auto failing = [](int64_t i) {
    if (i == 7) fail("task {}", i);
  };
  EXPECT_THROW(own_threads().for_each(100, failing), Error);
  EXPECT_TRUE(sums_correctly());
}

TEST(OwnThreads, SurvivesFork) {
  ASSERT_TRUE(sums_correctly());
  const pid_t child = fork();
  if (child == 0) _exit(sums_correctly() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace bitkiln
