// The order in which the settings that were left out give way.
#pragma once

#include <functional>
#include <tuple>

#include "turbo/engine/plan/plan.h"

namespace turbo {

inline constexpr int kContextFloor = 8192;  // the context falls below this only when nothing else can give way
inline constexpr int kSmallChunk = 512;     // the chunk while others decode, and the least that it is lowered to

inline constexpr int kUsefulContext = 4096;

// A shorter context than this is a last resort, unless it is all that the model has or the settings ask for.
int useful_context(const ModelSpec& spec, const Settings& settings);

// The settings that can give way.
struct Choice {
  int session_len;
  int prefill_chunk;
  int max_batch_size;
  int image_tokens;  // 0 unless an encoder takes pictures whole
};

using Fits = std::function<bool(const Choice&)>;

// The first choice in that order that fits; the last if none does.
Choice lower(Choice wanted, const ModelSpec& spec, const Settings& settings, const Fits& fits);

// Of two plans, the one that has given way less has more.
std::tuple<bool, int, int, bool, int, int, int> merit(const Plan& plan, const ModelSpec& spec);

}  // namespace turbo
