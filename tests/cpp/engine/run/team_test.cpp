// What a failure on any one rank comes to: an exception with its cause, and everything given back.
#include <gtest/gtest.h>

#include <map>
#include <thread>

#include "engine/client.h"
#include "engine/faults.h"
#include "support/backends.h"
#include "support/throws.h"
#include "support/tiny_model.h"

namespace turbo::test {
namespace {

ModelSpec one_layer() {
  TinyOptions options;
  options.layers = 1;
  return tiny_spec(options);
}

class TeamTest : public testing::TestWithParam<Ranks> {
 protected:
  void SetUp() override {
    if (const std::string why = why_unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
    Settings settings;
    settings.session_len = kPageTokens;
    settings.cache_tokens = kPageTokens;
    settings.max_batch_size = 1;
    settings.max_prefill_token_num = 8;
    settings.tp = ranks;
    settings.threads = 2;
    plan = make_plan(model.spec(), settings, {GetParam().kind, "", kGiB});
  }

  // A request for three tokens, of which the second and third replay a graph on a card.
  Answer answer_with(Site site, int rank, int passes) {
    faults.plant(site, -1, 0);
    Devices devices = open_faulty_devices(GetParam(), Checks::on, faults);
    Engine engine(load_team(std::move(devices), model.spec(), plan, model), plan,
                  {model.spec().vocabulary, model.spec().token_limit}, Checks::on);
    faults.plant(site, rank, passes);
    Client client;
    return client.await(engine.submit(plain_request(5, 3), client.outbox));
  }

  const int ranks = GetParam().count;
  const bool on_cuda = GetParam().kind == BackendKind::cuda;
  TinyModel model{one_layer()};
  Plan plan;
  Faults faults;
};

TEST_P(TeamTest, AFailureAtEachAllocationOfStartUpIsThrownAndLeaksNothing) {
  // With the sanitizer's checks, each buffer is an allocation of its own. Connecting cards that often would be slow.
  const Checks checks = on_cuda ? Checks::on : Checks::separate;
  for (int rank = 0; rank < ranks; ++rank) {
    int passes = 0;
    for (bool struck = true; struck; ++passes) {
      SCOPED_TRACE(concat("allocation ", passes, " of rank ", rank));
      faults.plant(Site::allocation, rank, passes);
      const auto result = throws<OutOfMemoryError>(
          [&] { load_team(open_faulty_devices(GetParam(), checks, faults), model.spec(), plan, model); },
          Faults::kMessage);
      struck = faults.struck();
      ASSERT_EQ(static_cast<bool>(result), struck) << result.message();
      ASSERT_EQ(faults.held, 0);
    }
    EXPECT_GT(passes, on_cuda ? 7 : 20);  // on a card: two each of streams, pools and events, and a graph
  }
}

TEST_P(TeamTest, AFailureInMidRunEndsTheRequestWithItsCauseAndNoWrongToken) {
  const Answer whole = answer_with(Site::op, -1, 0);
  ASSERT_EQ(whole.tokens.size(), 3u);
  for (const Site site : {Site::op, Site::collective, Site::wait}) {
    for (int rank = 0; rank < ranks && (site != Site::collective || ranks > 1); ++rank) {
      int passes = 0;
      for (;; passes += on_cuda && site == Site::op && passes < 12 ? 4 : 1) {
        SCOPED_TRACE(concat("pass ", passes, " of site ", static_cast<int>(site), " on rank ", rank));
        const Answer answer = answer_with(site, rank, passes);
        ASSERT_EQ(faults.held, 0);
        ASSERT_TRUE(std::equal(answer.tokens.begin(), answer.tokens.end(), whole.tokens.begin()));
        if (!faults.struck()) break;
        ASSERT_EQ(answer.finish_reason, FinishReason::error);
        ASSERT_EQ(answer.error, concat(ranks > 1 ? concat("rank ", rank, ": ") : "", Faults::kMessage));
      }
      EXPECT_GE(passes, 3);
    }
  }
}

TEST_P(TeamTest, AFailureWhileWarmingUpOrCapturingIsThrownAndLeaksNothing) {
  for (const Site site : {Site::op, Site::collective}) {
    for (int passes = 0; site == Site::op || ranks > 1; passes += 3) {
      faults.plant(site, ranks - 1, passes);
      const auto result = throws<DeviceError>(
          [&] { load_team(open_faulty_devices(GetParam(), Checks::on, faults), model.spec(), plan, model); },
          Faults::kMessage);
      ASSERT_EQ(static_cast<bool>(result), faults.struck()) << result.message();
      ASSERT_EQ(faults.held, 0);
      if (!result) break;
    }
  }
}

TEST_P(TeamTest, ARankThatNeverComesEndsTheStepAtItsDeadline) {
  if (ranks == 1) GTEST_SKIP() << "a lone rank waits for nobody";
  plan.step_timeout = on_cuda ? 5 : 2;
  const Answer answer = answer_with(Site::stall, 1, 1);
  const std::string message = concat("a step did not finish within step_timeout (", plan.step_timeout, " s)");
  EXPECT_EQ(answer.error.rfind(message, 0), 0u) << answer.error;
  EXPECT_TRUE(answer.tokens.empty());
  // The engine has not waited for its loop, which frees everything once the ranks are released.
  for (int naps = 0; faults.held > 0 && naps < 30'000; ++naps)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_EQ(faults.held, 0);
}

TEST_P(TeamTest, EachTensorIsReadOnceAndDroppedOnTheLoadingThreadOneMatrixAtATime) {
  struct Watched : TinyModel {
    using TinyModel::TinyModel;
    HostTensor read(const std::string& name) override {
      EXPECT_EQ(std::this_thread::get_id(), thread);
      EXPECT_EQ(++reads[name], 1) << name;
      most = std::max(most, ++held);
      const auto drop = [this](void*) {
        EXPECT_EQ(std::this_thread::get_id(), thread);
        --held;
      };
      return {TinyModel::read(name).tensor, std::shared_ptr<void>(nullptr, drop)};
    }
    std::thread::id thread = std::this_thread::get_id();
    std::map<std::string, int> reads;
    int held = 0, most = 0;
  };
  ModelSpec spec = model.spec();
  spec.layers[0].feed_forward.up.format = {DType::f16, 4, 32, true};
  Watched watched(spec);
  Settings settings;
  settings.tp = ranks;
  settings.threads = 2;
  settings.max_batch_size = 1;
  const auto team =
      load_team(open_devices(GetParam()), spec, make_plan(spec, settings, {GetParam().kind, "", kGiB}), watched);
  EXPECT_EQ(watched.most, 3);  // weight, scales and zeros
  EXPECT_EQ(watched.held, 0);
}

INSTANTIATE_TEST_SUITE_P(cpu, TeamTest,
                         testing::Values(Ranks{BackendKind::cpu, 1}, Ranks{BackendKind::cpu, 2},
                                         Ranks{BackendKind::cpu, 4}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cuda, TeamTest, testing::Values(Ranks{BackendKind::cuda, 1}, Ranks{BackendKind::cuda, 2}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo::test
