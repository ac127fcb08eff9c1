#include "turbo/engine/request.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "turbo/core/error.h"

namespace turbo {
namespace {

constexpr Vocabulary kVocabulary{5000, 4990};
constexpr int kSession = 10;

Request valid_request() {
  Request request;
  request.prompt = {1, 2, 4999};
  return request;
}

std::string refusal(const std::function<void(Request&)>& change) {
  Request request = valid_request();
  change(request);
  try {
    make_job(request, kVocabulary, kSession);
  } catch (const RequestError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(Request, APromptMustLeaveRoomForAnAnswer) {
  EXPECT_EQ(refusal([](Request& r) { r.prompt.clear(); }), "the prompt is empty");
  EXPECT_EQ(refusal([](Request& r) { r.prompt.resize(9); }), "accepted");
  EXPECT_EQ(refusal([](Request& r) { r.prompt.resize(10); }),
            "the prompt is too long: it has 10 tokens, and session_len is 10, the answer included");
  EXPECT_EQ(refusal([](Request& r) { r.prompt.resize(10), r.logits = true; }), "accepted");
  EXPECT_EQ(refusal([](Request& r) { r.prompt.resize(11), r.logits = true; }),
            "the prompt is too long: it has 11 tokens, and session_len is 10");
}

TEST(Request, IdsOutsideTheVocabularyAreRefusedByField) {
  for (const int64_t id : {int64_t{-1}, int64_t{5000}, int64_t{1} << 32}) {
    const std::string cause = concat(": token id ", id, " is outside the vocabulary of 5000 tokens");
    EXPECT_EQ(refusal([&](Request& r) { r.prompt[1] = id; }), "prompt" + cause);
    EXPECT_EQ(refusal([&](Request& r) { r.stop_ids = {id}; }), "stop_ids" + cause);
    EXPECT_EQ(refusal([&](Request& r) { r.logit_bias[id] = 1; }), "logit_bias" + cause);
  }
}

TEST(Request, SnapshotPointsAreFewAndWithinThePrompt) {
  EXPECT_EQ(refusal([](Request& r) { r.snapshot_points = {3, 0, 3}; }), "accepted");
  EXPECT_EQ(refusal([](Request& r) { r.snapshot_points = {4}; }), "snapshot_points: expected 0 to 3, found 4");
  EXPECT_EQ(refusal([](Request& r) { r.snapshot_points = {-1}; }), "snapshot_points: expected 0 to 3, found -1");
  EXPECT_EQ(refusal([](Request& r) { r.snapshot_points.resize(9); }), "snapshot_points: expected at most 8, found 9");
}

TEST(Request, NumbersThatTheSamplerCannotUseAreRefusedByField) {
  const struct {
    std::string name;
    double Request::* field;
    std::vector<double> bad;
  } cases[] = {{"temperature", &Request::temperature, {-1, 1e-60}},
               {"top_p", &Request::top_p, {0, 1e-60, 1.01}},
               {"min_p", &Request::min_p, {-0.1, 1.01}},
               {"repetition_penalty", &Request::repetition_penalty, {0, -1, 1e-60}},
               {"presence_penalty", &Request::presence_penalty, {}},
               {"frequency_penalty", &Request::frequency_penalty, {}}};
  for (auto test : cases) {
    test.bad.insert(test.bad.end(), {NAN, INFINITY, -INFINITY, 1e60, -1e60});
    for (const double value : test.bad) {
      const std::string message = refusal([&](Request& r) { r.*test.field = value; });
      EXPECT_EQ(message.rfind(test.name + ": expected", 0), 0u) << message;
      EXPECT_NE(message.find(concat("found ", value)), std::string::npos) << message;
    }
  }
  for (const double bias : {double{NAN}, double{INFINITY}, 1e60, -1e60}) {
    EXPECT_EQ(refusal([&](Request& r) { r.logit_bias[3] = bias; }).rfind("logit_bias: expected", 0), 0u);
  }
}

TEST(Request, CountsOutOfRangeAreRefused) {
  EXPECT_EQ(refusal([](Request& r) { r.max_new_tokens = -1; }), "max_new_tokens: expected 0 or more, found -1");
  EXPECT_EQ(refusal([](Request& r) { r.min_new_tokens = -1; }), "min_new_tokens: expected 0 or more, found -1");
  EXPECT_EQ(refusal([](Request& r) { r.top_k = -1; }), "top_k: expected 0 or more, found -1");
  EXPECT_EQ(refusal([](Request& r) { r.logprobs = 1025; }), "logprobs: expected 0 to 1024, found 1025");
  EXPECT_EQ(refusal([](Request& r) {
              for (int id = 0; id < kMaxTokenBiases; ++id) r.logit_bias[id] = 1;
              r.stop_ids = {0, 4000};
              r.min_new_tokens = 1;
            }),
            "logit_bias: at most 2048 tokens may be biased or banned, found 2049");
}

TEST(Request, HugeCountsAreClamped) {
  Request request = valid_request();
  request.max_new_tokens = request.min_new_tokens = request.top_k = int64_t{1} << 40;
  request.stop_ids = {7};
  const Job job = make_job(request, kVocabulary, kSession);
  EXPECT_EQ(job.max_new_tokens, 7);
  EXPECT_EQ(job.sampling->row.top_k, 0);
  EXPECT_EQ(job.sampling->biases.at(0).until, kSession);
}

TEST(Request, AMinimumLengthMergesWithTheBiases) {
  Request request = valid_request();
  request.stop_ids = {9, 7, 9};
  request.min_new_tokens = 2;
  request.logit_bias = {{7, 1.5}, {8, -INFINITY}};
  const Job job = make_job(request, kVocabulary, kSession);
  std::string biases;
  for (const auto& [token, bias, until] : job.sampling->biases) biases += concat(token, " ", bias, " ", until, "; ");
  EXPECT_EQ(biases, "7 1.5 5; 8 -inf 0; 9 0 5; ");
}

TEST(Request, LogitsBeyondTheHostsMemoryAreRefused) {
  Request request;
  request.prompt.resize(1 << 20);
  request.logits = true;
  EXPECT_THROW(make_job(request, {1 << 30, 1 << 30}, 1 << 20), OutOfMemoryError);
}

}  // namespace
}  // namespace turbo
