#include "turbo/engine/plan.h"

#include <bitset>
#include <cmath>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/engine/planner.h"
#include "turbo/models/decoder.h"
#include "turbo/ops/kv_layout.h"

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
  positive("gpu_memory", settings.gpu_memory);
  positive("tp", settings.tp);
  positive("threads", settings.threads);
  require(settings.kv_bits == 16 || settings.kv_bits == 8 || settings.kv_bits == 4,
          "kv_bits: expected 16, 8 or 4, found ", settings.kv_bits);
  const double fraction = settings.cache_max_entry_count.value_or(0.5);
  require(fraction > 0 && fraction < 1, "cache_max_entry_count: expected a fraction above 0 and below 1, found ",
          fraction);
  require(settings.step_timeout > 0, "step_timeout: expected a number of seconds above 0, found ",
          settings.step_timeout);
  require(device.free_bytes >= 0, "free_bytes: expected 0 or more, found ", device.free_bytes);
}

// A cache of a given size may fit by cutting the session short, which is no advice for one who gave its length.
bool works(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  const Plan plan = fit_plan(spec, settings, device);
  return plan.fits && plan.session_len == settings.session_len.value_or(plan.session_len);
}

// Which of the given settings a suggestion may replace.
enum Freedom : unsigned { kSession = 1, kBatch = 2, kChunk = 4, kCache = 8, kMemory = 16, kPicture = 32 };

// Finds flags that make a refused plan fit: it plans again with some given settings left out, and reads off what the
// plan chose for them.
class Advisor {
 public:
  Advisor(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device)
      : spec_(spec), given_(settings), device_(device) {}

  // Each change that works alone; failing those, the fewest that work together.
  std::vector<std::string> suggestions() const {
    std::vector<std::string> found;
    for (size_t changes = 1; changes <= kFreedoms && found.empty(); ++changes) {
      for (unsigned freedoms = 1; freedoms < 1u << kFreedoms; ++freedoms) {
        if (std::bitset<kFreedoms>(freedoms).count() != changes) continue;
        if (const auto flags = suggest(freedoms)) found.push_back(*flags);
      }
    }
    // Left to itself, the cache keeps a margin, or a CPU's quarter, that a cache of a given size need not.
    if (given_.session_len && !given_.cache_given()) {
      Settings settings = given_;
      settings.cache_tokens = given_.session_len;
      if (works(spec_, settings, device_)) found.push_back(concat("--cache-tokens ", *settings.cache_tokens));
    }
    return found;
  }

 private:
  static constexpr size_t kFreedoms = 6;

  // The cache's share of what the weights leave: in whole hundredths, if those still hold a page and a state.
  static double fraction_for(const Plan& plan) {
    const double left = plan.device_bytes - plan.weights_bytes, share = plan.cache_bytes / left;
    const double least = (plan.state_bytes_per_sequence + kPageTokens * plan.kv_bytes_per_token) / left;
    const double hundredths = std::floor(share * 100) / 100;
    return hundredths > least ? hundredths : std::ceil(share * 1e6) / 1e6;
  }

  std::optional<std::string> suggest(unsigned freedoms) const {
    Settings free = given_;
    bool all_given = true;
    const auto leave_out = [&](auto& setting) { all_given &= std::exchange(setting, std::nullopt).has_value(); };
    if (freedoms & kSession) leave_out(free.session_len);
    if (freedoms & kBatch) leave_out(free.max_batch_size);
    if (freedoms & kChunk) leave_out(free.max_prefill_token_num);
    if (freedoms & kPicture) leave_out(free.max_image_tokens);
    if (freedoms & kMemory) leave_out(free.gpu_memory);
    if (freedoms & kCache) {
      all_given &= free.cache_given();
      free.cache_tokens.reset();
      free.cache_max_entry_count.reset();
    }
    if (!all_given) return std::nullopt;
    const Plan plan = fit_plan(spec_, free, device_);
    if (!plan.fits || (freedoms & kPicture && !plan.images)) return std::nullopt;

    Settings settings = given_;
    std::string flags;
    const auto give = [&](auto& setting, const char* flag, auto value) {
      setting = value;
      flags += concat(flags.empty() ? "" : " ", flag, " ", value);
    };
    if (freedoms & kBatch) give(settings.max_batch_size, "--max-batch-size", plan.max_batch_size);
    if (freedoms & kChunk) give(settings.max_prefill_token_num, "--max-prefill-token-num", plan.prefill_chunk);
    if (freedoms & kPicture) give(settings.max_image_tokens, "--max-image-tokens", plan.images->tile_tokens);
    if (freedoms & kCache) {
      // An appended fraction would not outrank a given cache_tokens.
      if (given_.cache_tokens) {
        give(settings.cache_tokens, "--cache-tokens", int64_t{plan.pages - plan.state_blocks} * kPageTokens);
      } else {
        give(settings.cache_max_entry_count, "--cache-max-entry-count", fraction_for(plan));
      }
    }
    if (freedoms & kMemory) {
      settings.gpu_memory = round_up(plan.device_bytes, kMiB);
      flags += concat(flags.empty() ? "" : " ", "--gpu-memory ", *settings.gpu_memory / kMiB, "MiB");
    }
    if (freedoms & kSession) {
      settings.session_len = plan.session_len;  // a fraction that was rounded down may hold a little less
      give(settings.session_len, "--session-len", fit_plan(spec_, settings, device_).session_len);
    }
    if (!works(spec_, settings, device_)) return std::nullopt;
    return flags;
  }

  const ModelSpec& spec_;
  const Settings& given_;
  const DeviceDescription& device_;
};

// The fewest cards on which it fits as it is, or else with other settings.
std::optional<std::string> more_ranks(const ModelSpec& spec, Settings settings, const DeviceDescription& device) {
  std::optional<std::string> with_changes;
  while (settings.tp < device.cards) {
    if (!divides_among(spec, ++settings.tp)) continue;
    const std::string flag = concat("--tp ", settings.tp);
    if (works(spec, settings, device)) return flag;
    if (with_changes) continue;
    const std::vector<std::string> changes = Advisor(spec, settings, device).suggestions();
    if (!changes.empty()) with_changes = flag + " " + changes.front();
  }
  return with_changes;
}

// The most bits that the cache can keep.
std::optional<std::string> fewer_kv_bits(const ModelSpec& spec, Settings settings, const DeviceDescription& device) {
  while (settings.kv_bits > 4) {
    settings.kv_bits /= 2;
    if (works(spec, settings, device)) return concat("--quant-policy ", settings.kv_bits);
  }
  return std::nullopt;
}

std::vector<std::string> on_the_same_cards(const ModelSpec& spec, const Settings& settings,
                                           const DeviceDescription& device) {
  std::vector<std::string> found = Advisor(spec, settings, device).suggestions();
  if (const std::optional<std::string> flag = fewer_kv_bits(spec, settings, device)) found.push_back(*flag);
  return found;
}

// With a change of settings too, if that is what it takes and nothing else helps.
std::optional<std::string> without_encoder(ModelSpec spec, const Settings& settings, const DeviceDescription& device,
                                           bool nothing_else) {
  if (!std::exchange(spec.vision, std::nullopt)) return std::nullopt;
  const std::string flag = "--language-model-only";
  if (works(spec, settings, device)) return flag;
  if (!nothing_else) return std::nullopt;
  const std::vector<std::string> changes = on_the_same_cards(spec, settings, device);
  return changes.empty() ? std::nullopt : std::optional(flag + " " + changes.front());
}

// Quantising the weights changes the answers most, so it is suggested only when no setting helps on these cards.
std::vector<std::string> suggestions(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
                                     const std::vector<SmallerModel>& smaller) {
  std::vector<std::string> found = on_the_same_cards(spec, settings, device);
  const bool settings_help = !found.empty();
  if (const auto flags = without_encoder(spec, settings, device, !settings_help)) found.push_back(*flags);
  if (const std::optional<std::string> flags = more_ranks(spec, settings, device)) found.push_back(*flags);
  if (settings_help) return found;
  for (const auto& [flags, model] : smaller) {
    if (!divides_among(model, settings.tp)) continue;
    if (works(model, settings, device)) {
      found.push_back(flags);
      continue;
    }
    for (const std::string& more : on_the_same_cards(model, settings, device)) found.push_back(flags + " " + more);
  }
  if (!found.empty()) return found;
  for (const auto& [flags, model] : smaller) {
    if (const std::optional<std::string> more = more_ranks(model, settings, device))
      found.push_back(flags + " " + *more);
  }
  return found;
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
  Plan plan = fit_plan(spec, settings, device);
  if (plan.fits) return plan;

  plan.suggestions = suggestions(spec, settings, device, smaller);
  plan.refusal = concat(
      "The model does not fit on ", device.name.empty() ? "this device" : device.name, ". ", plan.refusal,
      plan.suggestions.empty() ? " It takes a smaller model, or more free memory." : " It fits with any one of these:");
  for (const std::string& flags : plan.suggestions) plan.refusal += "\n  " + flags;
  return plan;
}

}  // namespace turbo
