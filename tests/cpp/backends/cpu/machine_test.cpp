#include "turbo/backends/cpu/machine.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "turbo/backends/cpu/backend.h"

namespace turbo::cpu {
namespace {

// A made-up machine with 8 GiB available, and four cores of two hardware threads.
class Machine : public testing::Test {
 protected:
  void SetUp() override {
    root_ = testing::TempDir() + "turbo-machine-XXXXXX";
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    write("proc/meminfo", "MemTotal: 16777216 kB\nHugePages_Total: 0\nMemAvailable:    8388608 kB");
    for (int cpu = 0; cpu < 8; ++cpu) {
      write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list",
            std::to_string(cpu % 4) + "," + std::to_string(cpu % 4 + 4));
    }
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& name, const std::string& text) {
    const std::filesystem::path path = root_ + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << "\n";
  }
  void write_cgroup(const std::string& name, const std::string& text) { write("sys/fs/cgroup/" + name, text); }
  int cores(const std::vector<int>& cpus = {0, 1, 2, 3, 4, 5, 6, 7}) { return usable_cores(cpus, root_); }
  int64_t memory() { return available_memory(root_); }

 private:
  std::string root_;
};

TEST_F(Machine, CountsPhysicalCoresAmongTheAllowed) {
  EXPECT_EQ(cores(), 4);
  EXPECT_EQ(cores({0, 4, 5}), 2);
  EXPECT_EQ(cores({20, 21, 22}), 3);  // no topology
  EXPECT_EQ(cores({}), 1);
}

TEST_F(Machine, UnlimitedCgroupsChangeNothing) {
  write("proc/self/cgroup", "5:memory:/\n3:cpu,cpuacct:/\n0::/");
  write_cgroup("cpu.max", "max 100000");
  write_cgroup("memory.max", "max");
  write_cgroup("cpu/cpu.cfs_quota_us", "-1");
  write_cgroup("cpu/cpu.cfs_period_us", "100000");
  write_cgroup("memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(cores(), 4);
  EXPECT_EQ(memory(), 8 * kGiB);
}

TEST_F(Machine, TheTightestAncestorBindsInVersion2) {
  write("proc/self/cgroup", "0::/pod/a:b");
  write_cgroup("pod/a:b/cpu.max", "300000 100000");
  write_cgroup("pod/a:b/memory.max", "5000");
  write_cgroup("pod/a:b/memory.current", "1000");
  EXPECT_EQ(cores(), 3);
  EXPECT_EQ(memory(), 4000);

  write_cgroup("pod/cpu.max", "150000 100000");
  write_cgroup("pod/memory.max", "6000");
  write_cgroup("pod/memory.current", "5500");
  write_cgroup("pod/memory.stat", "anon 4800\nfile 700\ninactive_file 500\nactive_file 200");
  EXPECT_EQ(cores(), 2);
  EXPECT_EQ(memory(), 1200);
}

TEST_F(Machine, AVersion1ContainerSeesItsCgroupAtTheTop) {
  write("proc/self/cgroup", "7:cpuset:/other\n5:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f");
  write_cgroup("cpu/cpu.cfs_quota_us", "200000");
  write_cgroup("cpu/cpu.cfs_period_us", "100000");
  write_cgroup("cpu/other/cpu.cfs_quota_us", "100000");
  write_cgroup("cpu/other/cpu.cfs_period_us", "100000");
  write_cgroup("memory/memory.limit_in_bytes", "5000");
  write_cgroup("memory/memory.usage_in_bytes", "3000");
  write_cgroup("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500");
  EXPECT_EQ(cores(), 2);
  EXPECT_EQ(memory(), 2500);
}

TEST_F(Machine, AnExhaustedCgroupLeavesOneCoreAndNoMemory) {
  write("proc/self/cgroup", "0::/");
  write_cgroup("cpu.max", "1000 100000");
  write_cgroup("memory.max", "5000");
  write_cgroup("memory.current", "5100");
  EXPECT_EQ(cores(), 1);
  EXPECT_EQ(memory(), 0);
}

TEST(DefaultThreads, FollowAffinity) {
  std::thread([] {
    const int cpu = allowed_cpus().back();
    cpu_set_t one{};
    CPU_SET(cpu, &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(allowed_cpus(), std::vector<int>{cpu});
    EXPECT_EQ(default_threads(), 1);
  }).join();
}

}  // namespace
}  // namespace turbo::cpu
