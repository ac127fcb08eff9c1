// A sampler that returns an id outside the vocabulary, which the next step reads before the host has seen it.
#include <gtest/gtest.h>

#include "engine/client.h"
#include "support/backends.h"
#include "support/tiny_model.h"
#include "turbo/core/host_device.h"
#include "turbo/engine/run/team.h"

namespace turbo::test {
namespace {

// Borrows a host back end's kernels, and gives `stray` to each row whose seed is kStraySeed.
class StrayingBackend : public Backend {
 public:
  StrayingBackend(BackendKind kind, int32_t stray)
      : Backend(kind, std::make_unique<HostDevice>(), Checks::on),
        real_(open(kind, 1, "", Checks::off)),
        stray_(stray) {}

  std::string name() const override { return real_->name(); }
  int64_t free_bytes() override { return real_->free_bytes(); }

 private:
  void on_prepare() override { real_->prepare(limits()); }
  void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) override {
    real_->write_rows(matrix, part, first_row, row_step);
  }

  void launch(const Op& op, Stream&) override {
    real_->run(op, real_->stream());
    const auto* sample = std::get_if<Sample>(&op);
    for (int64_t index = 0; sample && index < sample->rows.rows; ++index) {
      const SampleRow& row = *sample->rows.row<SampleRow>(index);
      if (row.seed_low == kStraySeed) sample->chosen.row<TokenLogprob>(index)->token = stray_;
    }
  }

  std::unique_ptr<Backend> real_;
  int32_t stray_;
};

TEST(StrayId, FailsItsOwnRequestAndNoOther) {
  TinyModel model(tiny_spec({}));
  const ModelSpec& spec = model.spec();
  Settings settings;
  settings.session_len = kPageTokens;
  settings.max_batch_size = 2;
  settings.cache_tokens = 2 * kPageTokens;
  const Request sound = plain_request(5, 12);
  Request straying = plain_request(7, 12, 1);
  straying.seed = kStraySeed;
  straying.logprobs = 3;

  for (const BackendKind kind : {BackendKind::reference, BackendKind::cpu}) {
    for (const int32_t stray : {spec.token_limit, INT32_MAX, INT32_MIN}) {
      Plan plan = make_plan(spec, settings, {kind, "", kGiB});
      plan.steps_in_flight = 2;  // as on a card
      Engine engine(load_team(Devices(std::make_unique<StrayingBackend>(kind, stray)), spec, plan, model), plan,
                    {spec.vocabulary, spec.token_limit}, Checks::on);
      Client client;
      const Answer& alone = client.await(engine.submit(sound, client.outbox));
      const RequestId failing = engine.submit(straying, client.outbox), beside = engine.submit(sound, client.outbox);

      EXPECT_EQ(client.await(failing).error, concat("the sampler returned token id ", stray,
                                                    ", outside the vocabulary of ", spec.token_limit, " tokens"));
      EXPECT_TRUE(client.await(failing).tokens.empty());
      EXPECT_EQ(client.await(beside).finish_reason, FinishReason::length);
      EXPECT_EQ(client.await(beside).tokens, alone.tokens);
      EXPECT_EQ(engine.stats().pages_in_use, 0);
    }
  }
}

}  // namespace
}  // namespace turbo::test
