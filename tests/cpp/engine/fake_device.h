// A stand-in for a rank, whose answers go wrong if the scheduler misuses a page, a state or a slot.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "engine/fake_encoder.h"
#include "turbo/engine/plan/plan.h"
#include "turbo/engine/request.h"
#include "turbo/engine/step.h"

namespace turbo::test {

inline constexpr Vocabulary kFakeVocabulary{40, 32};

// Ways to make a request fail.
inline constexpr int32_t kNanToken = 39;        // its cache entry is NaN
inline constexpr uint64_t kCorruptingSeed = 1;  // a step that samples for it writes NaN, whatever the tokens
inline constexpr uint64_t kStraySeed = 2;       // its third sample is outside the vocabulary

// It runs a step as late as it can, reading and writing a cache through the page tables, and draws each token from a
// hash of all that it reads back. It throws on a step that breaks a rule of step.h or a limit of the plan.
// If the plan has state blocks, they hold a hash of all the tokens so far, from which each new cell is made.
// Its MTP head is the model itself, without masks, and `hits` says how often that is not made to miss.
class FakeDevice : public Executor {
 public:
  FakeDevice(const Plan& plan, int page_tokens);

  void launch(const Step& step) override;
  StepResult finish() override;

  double hits = 0.75;

 private:
  struct Slot {
    int length = 0;
    std::optional<int32_t> next_token;
    uint64_t counts = 0;            // a digest
    std::optional<uint64_t> state;  // after its accepted drafts, which the blocks lack
    std::vector<int32_t> drafts;
  };

  void check(const Step& step) const;
  void copy(const std::vector<BlockCopy>& copies);
  uint64_t read_state(const StepSequence& sequence);
  void write_state(const StepSequence& sequence, uint64_t state);
  SequenceResult run(StepSequence sequence, int rounds);
  std::vector<int32_t> draft(const StepSequence& sequence, int rounds, uint64_t before, uint64_t context);

  uint64_t& cell(const StepSequence& sequence, int position) {
    return block(sequence.pages.at(position / page_tokens_))[position % page_tokens_];
  }
  uint64_t* block(int32_t index) { return &cells_.at(index * page_tokens_); }

  Plan plan_;
  int page_tokens_;
  std::vector<uint64_t> cells_;  // [pages, page_tokens]
  std::vector<Slot> slots_;
  FakeEncoder encoder_;
  std::deque<Step> queue_;
};

// Everything that a request is told.
struct Answer {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;  // of every entry, end to end
  std::vector<float> logits;
  std::optional<FinishReason> finish_reason;
  std::string error;
  bool fault = false;
  int cached_tokens = 0;
  double queued_seconds = 0;

  void add(const Update& update);
};

// A fake grammar's mask after these tokens of an answer. Some allow one token only, and a few none.
uint32_t fake_mask(const Request& request, const std::vector<int32_t>& answer);

// The fake model's answer, worked out with no pages, slots or steps.
Answer solo_answer(const Request& request, int session_len, bool guided = false);

// A greedy request. Those with the same `flavour` share a prefix.
Request plain_request(int prompt_length, int max_new_tokens, int flavour = 0);
// Its session is the whole pool.
Plan plain_plan(int pages, int page_tokens, int steps_in_flight = 1);
// The plan, with a stage of each of these numbers of layers, and a step in flight for each.
Plan pipelined(Plan plan, const std::vector<int>& layers);

}  // namespace turbo::test
