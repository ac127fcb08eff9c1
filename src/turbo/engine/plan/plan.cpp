#include "turbo/engine/plan/plan.h"

#include "turbo/core/error.h"
#include "turbo/engine/plan/advice.h"
#include "turbo/engine/plan/layouts.h"
#include "turbo/engine/plan/planner.h"

namespace turbo {
namespace {

void validate(const Settings& settings, const DeviceDescription& device) {
  const auto positive = [](const char* name, std::optional<int64_t> value) {
    require(value.value_or(1) >= 1, name, ": expected 1 or more, found ", value.value_or(1));
  };
  positive("session_len", settings.session_len);
  positive("max_batch_size", settings.max_batch_size);
  positive("max_prefill_token_num", settings.max_prefill_token_num);
  positive("cache_tokens", settings.cache_tokens);
  positive("max_image_tokens", settings.max_image_tokens);
  positive("model_image_tokens", settings.model_image_tokens);
  for (const int64_t bytes : settings.rank_memory) positive("gpu_memory", bytes);
  positive("tp", settings.tp);
  positive("pp", settings.pp);
  positive("threads", settings.threads);
  require(settings.kv_bits == 16 || settings.kv_bits == 8 || settings.kv_bits == 4,
          "kv_bits: expected 16, 8 or 4, found ", settings.kv_bits);
  const double fraction = settings.cache_max_entry_count.value_or(0.5);
  require(fraction > 0 && fraction < 1, "cache_max_entry_count: expected a fraction above 0 and below 1, found ",
          fraction);
  require(settings.step_timeout > 0, "step_timeout: expected a number of seconds above 0, found ",
          settings.step_timeout);
  require(device.free_bytes >= 0, "free_bytes: expected 0 or more, found ", device.free_bytes);
  const int64_t ranks = int64_t{settings.tp} * settings.pp, sizes = settings.rank_memory.size();
  require(ranks <= INT32_MAX, "pp: ", settings.pp, " stages of ", settings.tp, " ranks are too many");
  require(sizes <= 1 || sizes >= ranks, "gpu_memory: expected one size, or one for each of ", ranks, " ranks, found ",
          sizes);
  const int64_t cards = device.cards.size();
  require(cards == 0 || cards >= ranks, "cards: expected one for each of ", ranks, " ranks, found ", cards);
}

std::string listed(const Advice& advice) {
  std::string text = concat("It fits with any one of these", advice.cramped ? ", but with a short context:" : ":");
  for (const std::string& flags : advice.flags) text += "\n  " + flags;
  return text;
}

}  // namespace

std::vector<GraphShape> Plan::graphs() const {
  std::vector<GraphShape> shapes;
  for (const int size : graph_sizes) shapes.push_back({size, 1});
  for (const int width : drafts.graph_widths) {
    for (const int size : graph_sizes) {
      if (size * width <= drafts.tokens) shapes.push_back({size, width});
    }
  }
  return shapes;
}

int Plan::requests_at_once(int tokens) const {
  if (!fits || tokens < 1 || tokens > session_len) return 0;
  return std::min<int64_t>(max_batch_size, pages / (ceil_div(tokens, kPageTokens) + state_blocks));
}

Plan make_plan(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
               const std::vector<SmallerModel>& smaller) {
  validate(settings, device);
  validate(spec);
  Plan plan;
  try {
    plan = fit_plan(spec, settings, device);
  } catch (const ModelError& error) {
    if (can_be_cut(spec, settings)) throw;
    const Advice advice = advise(spec, settings, device, smaller);
    if (advice.flags.empty()) throw;
    fail<ModelError>(error.what(), ". ", listed(advice));
  }
  if (plan.fits) return plan;

  const Advice advice = advise(spec, settings, device, smaller);
  plan.suggestions = advice.flags;
  plan.refusal =
      concat("The model does not fit on ", device.name.empty() ? "this device" : device.name, ". ", plan.refusal, " ",
             advice.flags.empty() ? "It takes a smaller model, or more free memory." : listed(advice));
  return plan;
}

}  // namespace turbo
