#include "base/usable_cpus.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <string>
#include <thread>

namespace bitkiln {
namespace {

namespace fs = std::filesystem;

class CpuQuota : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  void write(const fs::path& file, const std::string& content) const {
    fs::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << content << "\n";
  }

  std::optional<int> quota() const { return cpu_quota(root_); }

 private:
  fs::path root_ = fs::temp_directory_path() / ("bitkiln-cgroups-" + std::to_string(getpid()));
};

TEST_F(CpuQuota, IsAbsentWithoutALimit) {
  EXPECT_EQ(quota(), std::nullopt);
  write("proc/self/cgroup", "1:cpu:/\n0::/");
  write("sys/fs/cgroup/cpu.max", "max 100000");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(quota(), std::nullopt);
}

TEST_F(CpuQuota, IsRoundedUp) {
  write("proc/self/cgroup", "0::/");
  for (const auto& [limit, cpus] :
       {std::pair{"400000 100000", 4}, {"250000 100000", 3}, {"1000 50000", 1}}) {
    write("sys/fs/cgroup/cpu.max", limit);
    EXPECT_EQ(quota(), cpus);
  }
}

TEST_F(CpuQuota, IsTheLeastOfAllAncestors) {
  write("proc/self/cgroup", "0::/pods/pod:1/main");
  write("sys/fs/cgroup/pods/cpu.max", "6400000 100000");
  write("sys/fs/cgroup/pods/pod:1/cpu.max", "400000 100000");
  write("sys/fs/cgroup/pods/pod:1/main/cpu.max", "max 100000");
  write("sys/fs/cgroup/pods/other/cpu.max", "100000 100000");
  EXPECT_EQ(quota(), 4);
}

TEST_F(CpuQuota, IsFoundInAVersion1ContainerThatSeesTheHostsPath) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/docker/abc");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  write("sys/fs/cgroup/cpu/other/cpu.max", "100000 100000");
  EXPECT_EQ(quota(), 2);
}

TEST(UsableCpus, FollowTheAffinityMask) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(usable_cpus(), 1);
  }).join();
}

}  // namespace
}  // namespace bitkiln
