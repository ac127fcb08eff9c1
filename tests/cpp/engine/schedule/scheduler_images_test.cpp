#include <gtest/gtest.h>

#include "engine/rig.h"
#include "turbo/core/error.h"

namespace turbo::test {
namespace {

constexpr int kPage = 4;

// Tiles of up to 40 tokens, and a table for `stored` tokens.
Plan image_plan(int stored, int state_blocks = 0) {
  Plan plan = plain_plan(400, kPage, 2);
  plan.session_len = 200;
  plan.state_blocks = state_blocks;
  add_fake_encoder(plan, 40, kPage);
  plan.images->stored_tokens = stored;
  plan.images->token_cost = 1000;
  return plan;
}

// Three tokens, a picture of 5 x 8, and then a question. The picture ends three tokens into a page.
Request question(int picture, int words = 0) {
  Request request = plain_request(43, 3);
  for (const int64_t token : plain_request(9, 0, 1 + words).prompt) request.prompt.push_back(token);
  request.tiles = {fake_tile(3, 5, 8, picture)};
  return request;
}

const Answer& ask(Rig& rig, const Request& request) {
  const RequestId id = rig.add(request);
  rig.run();
  EXPECT_EQ(rig.answers[id].tokens, rig.solo(id).tokens);
  return rig.answers[id];
}

int64_t encoded(const Rig& rig) { return rig.scheduler.stats().encoded_tiles; }

TEST(SchedulerImages, AnotherPictureBehindTheSameIdsSharesNoPage) {
  Rig rig(image_plan(80), kPage);
  ask(rig, question(0));
  EXPECT_EQ(ask(rig, question(1)).cached_tokens, 0);
  Request turned = question(0);
  turned.tiles = {fake_tile(3, 8, 5, 0)};
  EXPECT_EQ(ask(rig, turned).cached_tokens, 0);
  turned.tiles.clear();
  EXPECT_EQ(ask(rig, turned).cached_tokens, 0);
}

TEST(SchedulerImages, ASecondQuestionEncodesNothingEvenAfterOtherPicturesHaveFilledTheTable) {
  for (const int state_blocks : {0, 2}) {
    Rig rig(image_plan(80, state_blocks), kPage);
    for (int picture = 0; picture < 6; ++picture) ask(rig, question(picture));
    for (int picture = 0; picture < 6; ++picture) EXPECT_EQ(ask(rig, question(picture, 1)).cached_tokens, 40);
    EXPECT_EQ(encoded(rig), 6);
  }
}

TEST(SchedulerImages, APictureAfterOtherWordsIsNotEncodedAgainUnlessPrefixCachingIsOff) {
  for (const bool caching : {true, false}) {
    Plan plan = image_plan(80);
    plan.prefix_caching = caching;
    Rig rig(plan, kPage);
    Request request = question(0);
    ask(rig, request);
    request.prompt[0] ^= 1;
    EXPECT_EQ(ask(rig, request).cached_tokens, 0);
    EXPECT_EQ(encoded(rig), caching ? 1 : 2);
  }
}

TEST(SchedulerImages, ManyOfTheLargestPicturesPassThroughATableForOneAndAreEachEncodedOnce) {
  Plan plan = image_plan(40);
  plan.prefill_chunk = plan.busy_prefill_chunk = 7;
  Rig rig(plan, kPage);
  for (int client = 0; client < 16; ++client) {
    Request request = plain_request(90, 3);
    request.tiles = {fake_tile(3, 5, 8, 2 * client), fake_tile(45, 8, 5, 2 * client + 1)};
    rig.add(request);
  }
  rig.run();
  for (RequestId id = 0; id < 16; ++id) EXPECT_EQ(rig.answers[id].tokens, rig.solo(id).tokens);
  EXPECT_EQ(encoded(rig), 32);
}

TEST(SchedulerImages, AStreamGoesOnAndAShortPromptStartsBetweenThePiecesOfAPicture) {
  Plan plan = image_plan(80);
  plan.images->token_cost = 1;
  plan.limits.tokens = 4;
  Rig rig(plan, kPage);
  rig.add(plain_request(4, 100));
  rig.step();
  rig.add(question(0));
  const RequestId brief = rig.add(plain_request(5, 1, 7));
  const VisionWork work(plan.images->encoder, {1, 5, 8}, plan.limits.tokens);
  int steps = 0;
  for (; encoded(rig) == 0; ++steps) {
    const Step step = rig.step();
    EXPECT_TRUE(step.sequences.front().tokens.empty());
    EXPECT_TRUE(rig.answers[brief].finish_reason);
    const auto [first, count] = step.encoding.pieces;
    int64_t cost = 0;
    for (int64_t piece = first; piece < first + count; ++piece) cost += work.cost(piece);
    EXPECT_TRUE(count == 1 || cost <= plan.busy_prefill_chunk / 2);
  }
  EXPECT_GT(steps, 8);
}

TEST(SchedulerImages, WorkOnACancelledPictureStops) {
  Plan plan = image_plan(40);
  plan.images->token_cost = 1;
  Rig rig(plan, kPage);
  rig.add(question(0));
  ASSERT_TRUE(rig.launch());
  rig.cancel(0);
  ask(rig, question(1));
  EXPECT_EQ(rig.answers[0].finish_reason, FinishReason::abort);
  EXPECT_EQ(encoded(rig), 1);
  ask(rig, question(0));
}

TEST(SchedulerImages, TheDoorNamesABadImage) {
  const Plan plan = image_plan(80);
  const auto refusal = [](std::vector<Tile> tiles, const std::optional<ImagePlan>& images) -> std::string {
    Request request = plain_request(50, 1);
    request.tiles = std::move(tiles);
    if (!request.tiles.empty()) request.tiles.back().image = 1;
    try {
      make_job(request, kFakeVocabulary, 200, images);
    } catch (const RequestError& error) {
      return error.what();
    }
    return "";
  };
  Tile short_of_pixels = fake_tile(0, 2, 2);
  short_of_pixels.pixels = std::make_shared<Pixels>(Pixels{short_of_pixels.pixels->key, {1, 2, 3}});
  const std::vector<std::pair<std::vector<Tile>, std::string>> cases = {
      {{Tile{}}, "no pixels"},
      {{short_of_pixels}, "expected 12 bytes of pixels, found 3"},
      {{fake_tile(0, 0, 4)}, "positive multiples"},
      {{fake_tile(0, 6, 7)}, "max_image_tokens is 40"},
      {{fake_tile(-1, 2, 2)}, "found them from -1"},
      {{fake_tile(47, 2, 2)}, "within positions 0 to 49"},
      {{fake_tile(0, 2, 2), fake_tile(3, 2, 2)}, "within positions 4 to 49"},
  };
  for (const auto& [tiles, cause] : cases) {
    const std::string message = refusal(tiles, plan.images);
    EXPECT_EQ(message.rfind("image 2: ", 0), 0u) << message;
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  }
  EXPECT_EQ(refusal({fake_tile(46, 2, 2)}, plan.images), "");
  EXPECT_NE(refusal({fake_tile(0, 2, 2)}, std::nullopt).find("takes no images"), std::string::npos);
}

}  // namespace
}  // namespace turbo::test
