#include <gtest/gtest.h>

#include "engine/client.h"
#include "engine/devices.h"
#include "support/tiny_model.h"
#include "support/tiny_vision.h"

namespace turbo::test {
namespace {

class ImagesOnRanks : public testing::TestWithParam<Ranks> {};

// Two of the largest tiles, which no other client has.
Request largest_pictures(const ImagePlan& images, int client) {
  const int side = images.encoder.tile > 0 ? images.encoder.tile : 4 * images.token_side();
  Request request = plain_request(2 * images.tile_tokens + 3, 2);
  for (int index = 0; index < 2; ++index) {
    const auto seed = static_cast<uint8_t>(2 * client + index);
    const Pixels pixels{{{seed}, side, side}, random_pixels({1, side, side}, seed)};
    request.tiles.push_back({std::make_shared<Pixels>(pixels), 1 + index * images.tile_tokens});
  }
  return request;
}

TEST_P(ImagesOnRanks, ThePlanIsExactlyWhatIsAllocatedWhileClientsSendTheLargestPictures) {
  if (const std::string reason = why_unavailable(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  constexpr int kClients = 3;
  for (const Tower tower : {Tower::intern, Tower::qwen}) {
    TinyOptions options;
    options.layers = 1;
    ModelSpec spec = tiny_spec(options);
    spec.vision = tiny_vision_spec(tower);
    TinyModel model(spec);
    Settings settings;
    settings.session_len = 64;
    settings.max_batch_size = 2;
    settings.max_prefill_token_num = 40;
    settings.cache_tokens = 4 * kPageTokens;
    settings.model_image_tokens = 16;
    settings.tp = GetParam().count;
    const Plan plan = make_plan(spec, settings, {GetParam().kind, "", kGiB});

    Devices devices = open_devices(GetParam(), Checks::off);  // guard bytes are not planned
    const Allocator& allocator = devices.backends.front()->allocator();
    const int64_t opening = allocator.bytes_held();
    Engine engine(load_team(std::move(devices), spec, plan, model), plan, {spec.vocabulary, spec.token_limit},
                  Checks::off);
    Client client;
    for (int id = 0; id < kClients; ++id) engine.submit(largest_pictures(*plan.images, id), client.outbox);
    for (int id = 0; id < kClients; ++id) EXPECT_EQ(client.await(id).tokens.size(), 2u) << client.await(id).error;

    EXPECT_EQ(engine.stats().encoded_tiles, 2 * kClients);
    const int64_t planned = plan.weights_bytes + plan.workspace_bytes + plan.cache_bytes;
    EXPECT_EQ(allocator.bytes_in_use() - opening, planned);
    EXPECT_EQ(allocator.bytes_held() - opening, planned);
    EXPECT_EQ(allocator.bytes_held(Memory::pinned), plan.staging_bytes);
  }
}

INSTANTIATE_TEST_SUITE_P(cpu, ImagesOnRanks, testing::Values(Ranks{BackendKind::cpu, 1}, Ranks{BackendKind::cpu, 2}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(cuda, ImagesOnRanks, testing::Values(Ranks{BackendKind::cuda, 1}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace turbo::test
