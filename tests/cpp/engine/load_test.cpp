// The whole runtime on a tiny random model, with more requests than its cache holds.
#include <gtest/gtest.h>

#include <future>

#include "engine/client.h"
#include "engine/devices.h"
#include "support/backends.h"
#include "support/tiny_model.h"

namespace turbo::test {
namespace {

// Holds the first step back, so that every request is queued by then, however the threads are timed.
class GatedExecutor : public Executor {
 public:
  GatedExecutor(std::unique_ptr<Executor> inner, std::future<void> gate)
      : inner_(std::move(inner)), gate_(std::move(gate)) {}

  void launch(const Step& step) override {
    gate_.wait();
    inner_->launch(step);
  }
  StepResult finish() override { return inner_->finish(); }

 private:
  std::unique_ptr<Executor> inner_;
  std::future<void> gate_;
};

struct Service {
  Service(const Ranks& ranks, Settings settings, int steps_in_flight) {
    TinyOptions options;
    options.layers = std::max(options.layers, ranks.stages);
    TinyModel model(tiny_spec(options));
    const ModelSpec& spec = model.spec();
    settings.tp = ranks.count;
    settings.pp = ranks.stages;
    settings.threads = 2;
    Plan plan = make_plan(spec, settings, {ranks.kind, "", 4 * kGiB});
    plan.steps_in_flight = steps_in_flight;
    auto executor =
        std::make_unique<GatedExecutor>(load_pipeline(open_stages(ranks), spec, plan, model), gate.get_future());
    engine =
        std::make_unique<Engine>(std::move(executor), plan, Vocabulary{spec.vocabulary, spec.token_limit}, Checks::on);
  }

  std::unique_ptr<Engine> engine;
  std::promise<void> gate;  // destroyed first, which also opens it
  Client client;
};

// They share first pages in threes, and each of them crosses into a new page as it decodes.
std::vector<Request> mixed_requests(int count, int new_tokens) {
  std::vector<Request> requests;
  for (int i = 0; i < count; ++i) {
    const int length = kPageTokens * (1 + i % 2) - 1 - i % (new_tokens / 2);
    Request& request = requests.emplace_back(plain_request(length, new_tokens, i % 3));
    request.prompt.back() = i;
    request.logprobs = i % 3;
    request.seed = i;
    if (i % 4 > 0) request.temperature = 0.9;
    if (i % 4 == 2) request.top_k = 20, request.top_p = 0.9;
    if (i % 3 == 1) request.repetition_penalty = 1.3, request.frequency_penalty = 0.5;
    if (i % 7 == 5) request.stop_ids = {3, 14, 15, 92, 65}, request.min_new_tokens = 4;
    request.logits = i % 11 == 6;
  }
  return requests;
}

bool is_cancelled(RequestId id) { return id % 5 == 3; }

std::map<RequestId, Answer> answers_under_load(const Ranks& ranks, const std::vector<Request>& requests, int chunk,
                                               int steps_in_flight) {
  Settings settings;
  settings.session_len = 4 * kPageTokens;
  settings.cache_tokens = 7 * kPageTokens;
  settings.max_batch_size = 4;
  settings.max_prefill_token_num = chunk;
  Service service(ranks, settings, steps_in_flight);
  for (const Request& request : requests) service.engine->submit(request, service.client.outbox);
  service.gate.set_value();
  for (RequestId id = 0; id < static_cast<RequestId>(requests.size()); ++id) {
    if (is_cancelled(id)) {
      service.client.await_tokens(id, id % 4);
      service.engine->cancel(id);
    }
    EXPECT_EQ(service.client.await(id).error, "") << "request " << id;
  }
  const Stats stats = service.engine->stats();
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_EQ(stats.pages_in_use, 0);
  EXPECT_EQ(stats.running + stats.waiting, 0);
  return service.client.answers;
}

std::vector<Answer> answers_alone(const Ranks& ranks, const std::vector<Request>& requests) {
  Settings settings;
  settings.session_len = 4 * kPageTokens;
  settings.cache_tokens = 4 * kPageTokens;
  settings.prefix_caching = false;
  Service service(ranks, settings, 1);
  service.gate.set_value();
  std::vector<Answer> answers;
  for (const Request& request : requests) {
    answers.push_back(service.client.await(service.engine->submit(request, service.client.outbox)));
  }
  return answers;
}

using CpuUnderLoad = testing::TestWithParam<Ranks>;
using CudaUnderLoad = testing::TestWithParam<Ranks>;

TEST_P(CpuUnderLoad, AnswersAreBitIdenticalToSoloAnswers) {
  const std::vector<Request> requests = mixed_requests(65, 80);
  const std::vector<Answer> alone = answers_alone(GetParam(), requests);
  for (const auto& [chunk, steps_in_flight] : {std::pair{17, 1}, {100, std::max(GetParam().stages, 2)}}) {
    int cache_hits = 0;
    for (const auto& [id, answer] : answers_under_load(GetParam(), requests, chunk, steps_in_flight)) {
      SCOPED_TRACE(concat("request ", id, ", with ", steps_in_flight, " steps in flight"));
      Answer expected = alone[id];
      if (is_cancelled(id) && answer.finish_reason == FinishReason::abort) {
        expected.tokens.resize(answer.tokens.size());
        expected.logprobs.resize(answer.logprobs.size());
        expected.logits.clear();
      }
      EXPECT_EQ(answer.tokens, expected.tokens);
      EXPECT_EQ(answer.logprobs, expected.logprobs);
      EXPECT_EQ(answer.logits, expected.logits);
      cache_hits += answer.cached_tokens > 0;
    }
    EXPECT_GT(cache_hits, 0);
  }
}

TEST_P(CudaUnderLoad, FinishesEveryRequestAndGetsEveryPageBack) {
  if (const std::string why = why_unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  const std::vector<Request> requests = mixed_requests(8, 80);
  for (const auto& [id, answer] : answers_under_load(GetParam(), requests, 100, 2)) {
    if (is_cancelled(id) || !requests[id].stop_ids.empty()) continue;
    EXPECT_EQ(answer.finish_reason, FinishReason::length);
    EXPECT_EQ(answer.tokens.size(), requests[id].logits ? 0u : 80u);
  }
}

INSTANTIATE_TEST_SUITE_P(cpu, CpuUnderLoad,
                         testing::Values(Ranks{BackendKind::cpu, 1}, Ranks{BackendKind::cpu, 2},
                                         Ranks{BackendKind::cpu, 1, 3}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cuda, CudaUnderLoad,
                         testing::Values(Ranks{BackendKind::cuda, 1}, Ranks{BackendKind::cuda, 4},
                                         Ranks{BackendKind::cuda, 2, 2}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo::test
