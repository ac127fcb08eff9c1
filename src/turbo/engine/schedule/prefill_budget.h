// How many prompt tokens a step holds, and whose they are. Integers only.
#pragma once

#include <cstdint>
#include <vector>

#include "turbo/engine/plan/plan.h"

namespace turbo {

// What is left of a prompt.
struct Prefill {
  int start = 0;
  int remaining = 0;
  int reach = 0;  // the longest chunk that can run now
};

// What a step holds besides its prompts.
struct StepLoad {
  bool busy = false;    // streams are waiting for it
  int decoding = 0;     // tokens
  int64_t encoded = 0;  // the encoder's work, in prompt tokens
};

// The encoder's part of a step, in prompt tokens: half of a chunk, so that images and text do not starve each other.
int64_t encoder_share(const Plan& plan, bool busy);

// The length of each prompt's chunk, which may be 0. Prompts come oldest first.
std::vector<int> choose_chunks(const std::vector<Prefill>& prefills, const Plan& plan, const StepLoad& load);

}  // namespace turbo
