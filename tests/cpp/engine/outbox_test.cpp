#include "turbo/engine/outbox.h"

#include <gtest/gtest.h>

#include "engine/client.h"

namespace turbo::test {
namespace {

Update token_update(RequestId request, int32_t token) {
  Update update;
  update.request = request;
  update.tokens = {token};
  update.logprobs = {{{token, -1}}};
  return update;
}

TEST(Outbox, IsReadableExactlyWhileUpdatesWait) {
  Outbox outbox;
  for (int round = 0; round < 2; ++round) {
    EXPECT_FALSE(readable(outbox));
    EXPECT_TRUE(outbox.take().empty());
    outbox.post(token_update(0, 5));
    outbox.post(token_update(1, 5));
    EXPECT_TRUE(readable(outbox));
    EXPECT_EQ(outbox.take().size(), 2u);
  }
}

TEST(Outbox, MergesWhatASlowReaderHasNotTaken) {
  Outbox outbox;
  for (int32_t token = 0; token < 100000; ++token) outbox.post(token_update(token % 2, token));
  Update last = token_update(1, 7);
  last.finish_reason = FinishReason::stop;
  outbox.post(last);

  const std::vector<Update> updates = outbox.take();
  ASSERT_EQ(updates.size(), 2u);
  EXPECT_FALSE(updates[0].finish_reason);
  EXPECT_EQ(updates[1].finish_reason, FinishReason::stop);
  ASSERT_EQ(updates[1].tokens.size(), 50001u);
  for (int i = 0; i <= 50000; ++i) {
    ASSERT_EQ(updates[1].tokens[i], i < 50000 ? 2 * i + 1 : 7);
    ASSERT_EQ(updates[1].logprobs.at(i).at(0).token, updates[1].tokens[i]);
  }
}

}  // namespace
}  // namespace turbo::test
