// CUDA ranks get a card each where there are enough, and share card 0 otherwise.
#include <gtest/gtest.h>

#include <atomic>
#include <filesystem>
#include <random>
#include <thread>

#include "support/backends.h"
#include "support/throws.h"
#include "turbo/backends/connect.h"
#include "turbo/core/graph.h"
#include "turbo/core/transfer.h"

namespace turbo::test {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<float>;

// The driver reads this before the program's first test makes a context.
const int kQueuesForSharedCards = setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

struct Setting {
  BackendKind kind;
  int ranks;
  bool graphs;

  friend void PrintTo(const Setting& setting, std::ostream* out) {
    *out << setting.ranks << "_ranks" << (setting.graphs ? "_in_graphs" : "");
  }
};

// Whole numbers, so that eight sum exactly in float16.
Values whole_numbers(int rank, int turn, int64_t count) {
  std::minstd_rand random(1 + rank + 100 * turn);
  Values values(count);
  for (float& value : values) value = static_cast<float>(random() % 201) - 100;
  return values;
}

class GroupTest : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    const BackendKind kind = GetParam().kind;
    if (const std::string why = why_unavailable(kind); !why.empty()) GTEST_SKIP() << why;
    const bool on_cards = kind == BackendKind::cuda, enough = on_cards && find_cards().cards.size() >= size_t(ranks_);
    ConnectOptions options;
    for (int rank = 0; on_cards && rank < ranks_; ++rank) options.ordinals.push_back(enough ? rank : 0);
    prepare_to_connect(options.ordinals);

    std::vector<Backend*> backends;
    for (int rank = 0; rank < ranks_; ++rank) {
      BackendOptions backend;
      backend.kind = kind;
      backend.checks = checks_from_environment() == Checks::separate ? Checks::separate : Checks::on;
      backend.ordinal = on_cards ? options.ordinals[rank] : 0;
      backend.library_folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
      backends.push_back(backends_.emplace_back(open_backend(backend)).get());
    }
    held_before_ = allocator(0).bytes_held();
    try {
      group_ = connect(backends, options);
    } catch (const DeviceError& error) {
      const std::string why = error.what();
      if (why.find("need NCCL") == std::string::npos) throw;
      GTEST_SKIP() << why;
    }
  }

  Allocator& allocator(int rank) { return backends_[rank]->allocator(); }
  Stream& stream(int rank) { return backends_[rank]->stream(); }
  Buffer allocate(int rank, DType dtype, int64_t rows, int64_t columns) {
    return allocator(rank).allocate("values", dtype, rows, columns, stream(rank));
  }

  void upload(int rank, const Tensor& target, const Values& values) {
    std::vector<char> bytes(target.bytes());
    narrow(values.data(), bytes.data(), target.dtype, target.size());
    copy(allocator(rank), target, Tensor::host(bytes.data(), target.dtype, 1, target.size()), stream(rank));
  }

  Values download(int rank, const Tensor& source) {
    std::vector<char> bytes(source.bytes());
    copy(allocator(rank), Tensor::host(bytes.data(), source.dtype, 1, source.size()), source, stream(rank));
    Values values(source.size());
    widen(bytes.data(), source.dtype, values.data(), source.size());
    return values;
  }

  // Enqueues `work` when called: as it is, or as a graph that was captured once.
  std::function<void()> prepare(int rank, const std::function<void()>& work) {
    if (!GetParam().graphs) return work;
    const auto graph = std::make_shared<Graph>(allocator(rank), stream(rank), work);
    return [this, rank, graph] { graph->launch(stream(rank)); };
  }

  void finish(int rank, const std::function<void()>& enqueue) {
    group_->barrier();
    const auto watch = group_->watch("a test's collective", 60s);
    enqueue();
    stream(rank).synchronize();
    group_->barrier();
    allocator(rank).verify_guards(stream(rank));
  }

  // All ranks but the last wait for an all-reduce, and must be released with this reason.
  void expect_release(const std::function<void()>& last_rank, const std::string& reason) {
    std::atomic<int> waiting{0};
    group_->on_each_rank([&](int rank) {
      const Buffer values = allocate(rank, DType::f16, 1, 256);
      const auto all_reduce = prepare(rank, [&] { group_->at(rank).all_reduce(*values, stream(rank)); });
      stream(rank).synchronize();
      group_->barrier();
      const auto wait = [&] {
        ++waiting;
        all_reduce();
        stream(rank).synchronize();
        group_->check();
      };
      if (rank < ranks_ - 1) {
        EXPECT_TRUE(throws<DeviceError>(wait, reason));
      } else {
        while (waiting < ranks_ - 1) std::this_thread::yield();
        std::this_thread::sleep_for(20ms);
        last_rank();
      }
      EXPECT_TRUE(throws<DeviceError>([&] { group_->barrier(); }, reason));
      EXPECT_TRUE(throws<DeviceError>([&] { group_->at(rank).broadcast(*values, stream(rank)); }, reason));
    });
  }

  const int ranks_ = GetParam().ranks;
  std::vector<std::unique_ptr<Backend>> backends_;
  std::unique_ptr<Group> group_;
  int64_t held_before_ = 0;
};

TEST_P(GroupTest, EachCollectiveGivesItsAnswerEveryTime) {
  EXPECT_EQ(allocator(0).bytes_held(), held_before_);
  group_->on_each_rank([&](int rank) {
    Communicator& communicator = group_->at(rank);
    for (const auto& shape : {std::tuple(DType::f16, 1, 1), {DType::f32, 3, 171}, {DType::f16, 7, 5121}}) {
      const DType dtype = std::get<0>(shape);
      const int64_t rows = std::get<1>(shape), columns = std::get<2>(shape), count = rows * columns;
      const Buffer sum = allocate(rank, dtype, rows, columns), part = allocate(rank, dtype, rows, columns);
      const Buffer all = rank == 0 ? allocate(rank, dtype, ranks_ * rows, columns) : Buffer();
      const auto collectives = prepare(rank, [&] {
        communicator.all_reduce(*sum, stream(rank));
        communicator.gather(*part, *all, stream(rank));
        communicator.broadcast(*part, stream(rank));
      });
      for (int turn = 0; turn < 2; ++turn) {
        Values total(count), joined;
        for (int other = 0; other < ranks_; ++other) {
          const Values values = whole_numbers(other, turn, count);
          for (int64_t i = 0; i < count; ++i) total[i] += values[i];
          joined.insert(joined.end(), values.begin(), values.end());
        }
        upload(rank, *sum, whole_numbers(rank, turn, count));
        upload(rank, *part, whole_numbers(rank, turn, count));
        finish(rank, collectives);
        EXPECT_EQ(download(rank, *sum), total);
        EXPECT_EQ(download(rank, *part), whole_numbers(0, turn, count));
        if (rank == 0) {
          EXPECT_EQ(download(rank, *all), joined);
        }
      }
    }
  });
}

TEST_P(GroupTest, AnAbortReleasesWaitingRanksWithTheFirstReason) {
  expect_release(
      [&] {
        group_->abort("the first reason");
        group_->abort("the second reason");
      },
      "the first reason");
}

TEST_P(GroupTest, TheWatchdogReleasesRanksThatWaitForOneThatNeverArrives) {
  Group::Watch watch;
  expect_release([&] { watch = group_->watch("a step", 100ms); }, "a step stalled: it did not finish in 0.1 s");
}

INSTANTIATE_TEST_SUITE_P(cpu, GroupTest,
                         testing::Values(Setting{BackendKind::cpu, 2, false}, Setting{BackendKind::cpu, 3, false},
                                         Setting{BackendKind::cpu, 4, false}),
                         testing::PrintToStringParamName());

std::vector<Setting> cuda_settings() {
  std::vector<Setting> settings;
  for (const int ranks : {2, 3, 4, 8}) {
    for (const bool graphs : {false, true}) settings.push_back({BackendKind::cuda, ranks, graphs});
  }
  return settings;
}
INSTANTIATE_TEST_SUITE_P(cuda, GroupTest, testing::ValuesIn(cuda_settings()), testing::PrintToStringParamName());

class HostGroupTest : public GroupTest {
 protected:
  testing::AssertionResult fails(const std::function<void(int)>& work, const std::string& text) {
    return throws([&] { group_->on_each_rank(work); }, text);
  }
};

TEST_P(HostGroupTest, SumsInRankOrderWhateverTheShape) {
  const auto term = [](int rank, int64_t i) { return (rank == 1 ? -1e4f : 1e4f / (1 + rank)) + 1.0f / (3 + rank + i); };
  group_->on_each_rank([&](int rank) {
    for (const int64_t count : {1, 511, 513, 1537, 5000}) {
      Values own(count), expected(count);
      for (int64_t i = 0; i < count; ++i) {
        own[i] = term(rank, i);
        expected[i] = term(0, i) + term(1, i) + term(2, i);
      }
      const Buffer values = allocate(rank, DType::f32, 1, count);
      upload(rank, *values, own);
      group_->at(rank).all_reduce(*values, stream(rank));
      EXPECT_EQ(download(rank, *values), expected);
    }
  });
}

TEST_P(HostGroupTest, RankZerosPartMayLieInItsPlace) {
  group_->on_each_rank([&](int rank) {
    const Buffer all = allocate(rank, DType::f32, 3, 1);
    upload(rank, *all, Values(3, 1.0f + rank));
    group_->at(rank).gather(all->first_rows(1), rank == 0 ? *all : Tensor(), stream(rank));
    EXPECT_EQ(download(rank, *all), rank == 0 ? Values({1, 2, 3}) : Values(3, 1.0f + rank));
  });
}

TEST_P(HostGroupTest, CallsThatDisagreeAreAnError) {
  const auto work = [&](int rank) {
    group_->at(rank).all_reduce(*allocate(rank, DType::f32, 1, rank == 2 ? 9 : 8), stream(rank));
  };
  EXPECT_TRUE(fails(work, "rank 0's all_reduce of [1, 8] float32 meets rank 2's all_reduce of [1, 9] float32"));
}

TEST_P(HostGroupTest, ABadArgumentOnOneRankEndsTheOthersWait) {
  group_->on_each_rank([&](int rank) {
    const Buffer part = allocate(rank, DType::f32, 1, 8), all = allocate(rank, DType::f32, 2, 8);
    EXPECT_TRUE(throws([&] { group_->at(rank).gather(*part, rank == 0 ? *all : Tensor(), stream(rank)); },
                       "gather: expected a contiguous [3, 8] float32 on rank 0, found [2, 8] float32"));
  });
}

TEST_P(HostGroupTest, BuffersAreChecked) {
  const auto work = [&](int rank) {
    Buffer values = allocate(rank, DType::f32, 1, 8);
    const Tensor view = *values;
    if (rank == 1) values = Buffer();
    group_->at(rank).broadcast(view, stream(rank));
  };
  EXPECT_TRUE(fails(work, "broadcast: values uses buffer 'values', which was freed"));
}

TEST_P(HostGroupTest, TheFirstExceptionKeepsItsType) {
  const auto work = [&](int rank) { rank == 2 ? fail<OutOfMemoryError>("no room") : group_->barrier(); };
  EXPECT_TRUE(throws<OutOfMemoryError>([&] { group_->on_each_rank(work); }, "no room"));
  EXPECT_TRUE(throws<DeviceError>([&] { group_->check(); }, "rank 2: no room"));
}

TEST_P(HostGroupTest, AStallNamesTheRankThatIsBehindAndNoWatchThatWasDropped) {
  (void)group_->watch("a step that finished", 200ms);
  Group::Watch watch;
  expect_release([&] { watch = group_->watch("a step", 300ms); },
                 "a step stalled: it did not finish in 0.3 s, and rank 2 is behind the others");
}

TEST_P(HostGroupTest, AStepThatIsSlowButMovingOutlastsItsDeadline) {
  const Group::Watch watch = group_->watch("a step", 1500ms);
  EXPECT_NO_THROW(group_->on_each_rank([&](int rank) {
    for (int layer = 0; layer < 25; ++layer) {
      std::this_thread::sleep_for(100ms);
      group_->at(rank).all_reduce(*allocate(rank, DType::f32, 1, 8), stream(rank));
    }
  }));
}

// Under the sanitizers this shows that no rank leaves while another still reads its buffer.
TEST_P(HostGroupTest, AnAbortInTheMidstOfCollectivesLeavesNoBufferInUse) {
  std::atomic<int> done{0};
  std::thread aborter([&] {
    while (done < 100) std::this_thread::yield();
    group_->abort("enough");
  });
  const auto work = [&](int rank) {
    for (;; ++done) group_->at(rank).all_reduce(*allocate(rank, DType::f32, 1, 4096), stream(rank));
  };
  EXPECT_TRUE(fails(work, "enough"));
  aborter.join();
}

INSTANTIATE_TEST_SUITE_P(reference, HostGroupTest, testing::Values(Setting{BackendKind::reference, 3, false}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo::test
