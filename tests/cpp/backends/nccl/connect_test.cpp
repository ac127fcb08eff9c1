// Every way in which NCCL goes wrong, played by a fake on the reference back end.
#include "turbo/backends/nccl/connect.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <deque>
#include <fstream>
#include <thread>

#include "fakes/nccl.h"
#include "support/backends.h"
#include "support/environment.h"
#include "support/throws.h"
#include "turbo/backends/nccl/device_code.h"

namespace turbo::test {
namespace {

using namespace std::chrono_literals;
using Fault = FakeNccl::Fault;

std::string variable(const char* name) { return std::getenv(name) ? std::getenv(name) : "unset"; }

class NcclTest : public testing::Test {
 protected:
  NcclTest() {
    // Connecting changes these, and the real NCCL must find them as they were.
    for (const char* name :
         {"TURBO_NCCL", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_NET_PLUGIN", "NCCL_RAS_ENABLE",
          "NCCL_GRAPH_REGISTER", "NCCL_RUNTIME_CONNECT", "NCCL_ALGO", "NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_MAX_CTAS",
          "NCCL_NVLS_ENABLE", "CUDA_DEVICE_MAX_CONNECTIONS"}) {
      saved_.emplace_back(name, "");
      unsetenv(name);
    }
    for (int rank = 0; rank < 3; ++rank) {
      backends_.push_back(owned_.emplace_back(open(BackendKind::reference)).get());
      cards_.push_back({rank, "RTX 2080 Ti", "", 75, 11 * kGiB, false});
    }
    options_.ordinals = {0, 1, 2};
    options_.nccl_paths = {"/nowhere", path_};
  }

  ~NcclTest() override {
    EXPECT_EQ(fake_.live, 0);
    EXPECT_FALSE(fake_.freed_in_use);
    fake_.fault = Fault::none;
    fake_.last_error = "";
    fake_.version = FakeNccl().version.load();
    fake_.aborted = 0;
  }

  std::unique_ptr<Group> connect() { return nccl::connect_cards(backends_, cards_, options_); }

  template <class Kind = DeviceError>
  void expect_refusal(const std::vector<std::string>& texts) {
    try {
      connect();
      ADD_FAILURE() << "it connected";
    } catch (const Kind& error) {
      for (const std::string& text : texts) EXPECT_PRED_FORMAT2(testing::IsSubstring, text, error.what());
    }
  }

  void all_reduce(Group& group, int rank) {
    Stream& stream = backends_[rank]->stream();
    group.at(rank).all_reduce(*backends_[rank]->allocator().allocate("values", DType::f32, 1, 4, stream), stream);
    group.check();
  }

  const std::string path_ = std::filesystem::read_symlink("/proc/self/exe").replace_filename("libfake_nccl.so");
  FakeNccl& fake_ = *static_cast<FakeNccl*>(dlsym(dlopen(path_.c_str(), RTLD_NOW), kFakeNcclSymbol));
  std::deque<ScopedVariable> saved_;
  std::vector<std::unique_ptr<Backend>> owned_;
  std::vector<Backend*> backends_;
  std::vector<Card> cards_;
  ConnectOptions options_;
};

TEST_F(NcclTest, AHealthyGroupIsDestroyedAndNotAborted) {
  auto group = connect();
  EXPECT_EQ(group->transport_name(), "NCCL 2.32.7");
  EXPECT_EQ(fake_.live, 3);
  group.reset();
  EXPECT_EQ(fake_.aborted, 0);
}

TEST_F(NcclTest, IsFoundInItsPythonPackage) {
  if (std::getenv("LD_AUDIT")) GTEST_SKIP() << "a simulator may answer to the name libnccl.so.2";
  const TemporaryFolder package;
  std::filesystem::create_directory(package.path() / "lib");
  std::filesystem::create_symlink(path_, package.path() / "lib/libnccl.so.2");
  options_.nccl_paths = {package.path()};
  fake_.version = 22703;
  EXPECT_EQ(connect()->transport_name(), "NCCL 2.27.3");
}

TEST_F(NcclTest, AMissingOrUnusableLibraryGetsTheRemedy) {
  setenv("TURBO_NCCL", "/nowhere/libnccl.so.2", 1);
  expect_refusal({"there is no NCCL at TURBO_NCCL=/nowhere/libnccl.so.2", "pip install \".[nccl]\""});

  const TemporaryFolder folder;
  std::ofstream(folder.path() / "text") << "not a library";
  setenv("TURBO_NCCL", (folder.path() / "text").c_str(), 1);
  expect_refusal({"several cards need NCCL, which cannot be opened", "pip install \".[nccl]\""});

  unsetenv("TURBO_NCCL");
  fake_.version = 2708;
  expect_refusal({"is NCCL 2.7.8, and turbo needs 2.18 or later", "pip install \".[nccl]\""});
}

TEST_F(NcclTest, ALibraryWithNoCodeForOneOfTheCardsIsRefused) {
  cards_[2] = {2, "Tesla V100", "", 70, 32 * kGiB, false};
  expect_refusal({"has no code for Tesla V100 (sm_70)", path_, "--force-reinstall --no-deps nvidia-nccl-cu12"});
}

TEST_F(NcclTest, MachineCodeServesItsOwnGenerationAndPtxAllLaterOnes) {
  for (const int architecture : {75, 79, 120, 130}) EXPECT_FALSE(nccl::lacks_code_for(path_, architecture));
  for (const int architecture : {70, 80, 100}) EXPECT_TRUE(nccl::lacks_code_for(path_, architecture));
  for (const char* unknown : {"/proc/self/exe", "/dev/null", "/nowhere"})
    EXPECT_FALSE(nccl::lacks_code_for(unknown, 70));
}

TEST_F(NcclTest, SharingACardNeedsARecentVersion) {
  options_.ordinals = {0, 1, 0};
  fake_.version = 22907;
  expect_refusal({"ranks that share a card need NCCL 2.30 or later", "is NCCL 2.29.7"});
}

TEST_F(NcclTest, ACardThatIsNotThereIsRefused) {
  options_.ordinals = {0, 1, 3};
  expect_refusal({"there is no card 3: 3 are visible"});
}

TEST_F(NcclTest, StaysOnLoopbackAndOtherwiseKeepsTheUsersSettings) {
  const ScopedVariable root("NCCL_COMM_ID", "127.0.0.1:1");
  setenv("NCCL_SOCKET_IFNAME", "eth0", 1);
  setenv("NCCL_RAS_ENABLE", "1", 1);
  setenv("NCCL_MAX_CTAS", "4", 1);
  connect();
  EXPECT_EQ(variable("NCCL_SOCKET_IFNAME"), "lo");
  EXPECT_EQ(variable("NCCL_IB_DISABLE"), "1");
  EXPECT_EQ(variable("NCCL_RAS_ENABLE"), "0");
  EXPECT_EQ(variable("NCCL_COMM_ID"), "unset");
  EXPECT_EQ(variable("NCCL_MULTI_RANK_GPU_ENABLE"), "unset");

  prepare_to_connect({1, 1});
  EXPECT_EQ(variable("NCCL_MULTI_RANK_GPU_ENABLE"), "1");
  EXPECT_EQ(variable("CUDA_DEVICE_MAX_CONNECTIONS"), "32");
  EXPECT_EQ(variable("NCCL_MAX_CTAS"), "4");
}

TEST_F(NcclTest, AWrongSumPointsAtPeerAccess) {
  fake_.fault = Fault::wrong_sum;
  expect_refusal({"all_reduce gave a wrong sum on rank 1", "at index 1048575", "IOMMU", "NCCL_P2P_DISABLE=1"});
}

TEST_F(NcclTest, AFirstCollectiveThatStallsPointsAtPeerAccess) {
  fake_.fault = Fault::lost_call;
  options_.deadline = 500ms;
  expect_refusal({"stalled", "in 0.5 s", "IOMMU", "NCCL_P2P_DISABLE=1"});
}

TEST_F(NcclTest, JoiningHasADeadlineAndWhatComesLateIsFreed) {
  fake_.fault = Fault::join_stalls;
  options_.deadline = 50ms;
  expect_refusal({"stalled while it joined the cards", "NCCL_P2P_DISABLE=1"});
  owned_.clear();
  fake_.fault = Fault::none;
  while (fake_.aborted < 3 || fake_.live > 0) std::this_thread::sleep_for(5ms);
}

TEST_F(NcclTest, AFailureToJoinGetsTheRemedyForItsCause) {
  fake_.fault = Fault::join_fails;
  fake_.last_error =
      "Error while creating shared memory segment /dev/shm/nccl-x (size 9637888), error: No space left on device (28)";
  expect_refusal({"failed in ncclCommInitRank", "No space left on device", "--shm-size"});
  fake_.last_error = "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'";
  expect_refusal({"built for a newer driver", "nvidia-nccl-cu12"});
  fake_.last_error = "Cuda failure 2 'out of memory'";
  expect_refusal<OutOfMemoryError>({"out of memory", "free for NCCL's buffers"});
  options_.ordinals = {0, 0, 0};
  fake_.last_error = "Multiple Ranks are using the same GPU/Partition.";
  expect_refusal({"before the process first uses CUDA"});
}

TEST_F(NcclTest, ACallThatFailsOnOneRankReleasesThoseInsideTheLibrary) {
  auto group = connect();
  fake_.fault = Fault::call_fails;
  const auto run = [&] { group->on_each_rank([&](int rank) { all_reduce(*group, rank); }); };
  EXPECT_TRUE(throws<DeviceError>(run, "NCCL 2.32.7 failed in all_reduce"));
  group.reset();
  EXPECT_EQ(fake_.aborted, 3);
}

TEST_F(NcclTest, AnErrorInTheBackgroundAbortsTheGroup) {
  const auto group = connect();
  fake_.last_error = "the proxy thread ended";
  fake_.fault = Fault::background_error;
  EXPECT_TRUE(throws<DeviceError>([&] { all_reduce(*group, 0); }, "the proxy thread ended"));
}

}  // namespace
}  // namespace turbo::test
