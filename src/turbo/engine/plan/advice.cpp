#include "turbo/engine/plan/advice.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/engine/plan/layouts.h"
#include "turbo/engine/plan/lowering.h"
#include "turbo/engine/plan/planner.h"

namespace turbo {
namespace {

using Flags = std::vector<std::string>;

// Which of the given settings a suggestion may replace.
enum Freedom : unsigned { kSession = 1, kBatch = 2, kChunk = 4, kCache = 8, kMemory = 16, kPicture = 32 };
constexpr size_t kFreedoms = 6;

void append(Flags& found, const Flags& more, const std::string& prefix = "") {
  for (const std::string& flags : more) found.push_back(prefix.empty() ? flags : prefix + " " + flags);
}

Flags first_of(Flags found) {
  found.resize(std::min<size_t>(found.size(), 1));
  return found;
}

// The cache's share of what the weights leave: in whole hundredths, if those still hold a page and a state.
double fraction_for(const Plan& plan) {
  double share = 0;
  for (const StagePlan& stage : plan.stages) {
    share = std::max(share, static_cast<double>(stage.cache_bytes) / (stage.device_bytes - stage.weights_bytes));
  }
  const double least = share * (plan.state_blocks + 1) / plan.pages, hundredths = std::floor(share * 100) / 100;
  return hundredths > least ? hundredths : std::ceil(share * 1e6) / 1e6;
}

// Raises each size to what the plan lets its ranks take, and returns them as the flag's value.
std::string raise_memory(std::vector<int64_t>& sizes, const Plan& plan) {
  for (int rank = 0; rank < plan.tp * plan.pp(); ++rank) {
    int64_t& size = sizes[sizes.size() == 1 ? 0 : rank];
    size = std::max(size, plan.stages[rank / plan.tp].device_bytes);
  }
  std::string text;
  for (int64_t& size : sizes) {
    const int64_t mebibytes = (size - 1) / kMiB + 1;
    text += concat(text.empty() ? "" : ",", mebibytes, "MiB");
    size = std::min(mebibytes, INT64_MAX / kMiB) * kMiB;
  }
  return text;
}

// Suggests only what leaves a context of `least_context` tokens.
class Advisor {
 public:
  Advisor(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device, int least_context)
      : spec_(spec), given_(settings), device_(device), least_context_(least_context) {}

  // Quantising the weights changes the answers most, so it is suggested only when no setting helps on these cards.
  Flags suggestions(const std::vector<SmallerModel>& smaller) const {
    Flags found = on_the_same_cards();
    const bool settings_help = !found.empty();
    if (spec_.vision && !given_.optional_encoder) {
      ModelSpec text = spec_;
      text.vision.reset();
      append(found, first_of(of(text).after("--language-model-only", !settings_help)));
    }
    append(found, other_layouts());
    if (settings_help || (!found.empty() && !can_be_cut(spec_, given_))) return found;
    for (const auto& [flags, model] : smaller) append(found, of(model).after(flags, true));
    if (!found.empty()) return found;
    for (const auto& [flags, model] : smaller) append(found, of(model).other_layouts(), flags);
    return found;
  }

 private:
  Advisor of(const ModelSpec& spec) const { return {spec, given_, device_, least_context_}; }

  // A cache of a given size may fit by cutting the session short, which is no advice for one who gave its length.
  bool serves(const Plan& plan, const Settings& settings) const {
    return plan.fits && plan.session_len >= std::max(least_context_, settings.session_len.value_or(0));
  }
  bool works(const Settings& settings) const {
    return can_be_cut(spec_, settings) && serves(fit_plan(spec_, settings, device_), settings);
  }

  // The flags that led here, if they are enough; or else those with a change of settings.
  Flags after(const std::string& flags, bool may_change) const {
    if (works(given_)) return {flags};
    Flags found;
    if (may_change) append(found, on_the_same_cards(), flags);
    return found;
  }

  Flags on_the_same_cards() const {
    if (!can_be_cut(spec_, given_)) return {};
    Flags found = other_settings();
    // Left to itself, the cache keeps a margin, or a CPU's quarter, that a cache of a given size need not.
    if (Settings settings = given_; given_.session_len && !given_.cache_given()) {
      settings.cache_tokens = given_.session_len;
      if (works(settings)) found.push_back(concat("--cache-tokens ", *settings.cache_tokens));
    }
    for (Settings settings = given_; settings.kv_bits > 4;) {  // the most bits that the cache can keep
      settings.kv_bits /= 2;
      if (!works(settings)) continue;
      found.push_back(concat("--quant-policy ", settings.kv_bits));
      break;
    }
    return found;
  }

  // Each change that works alone; failing those, the fewest that work together.
  Flags other_settings() const {
    Flags found;
    for (size_t changes = 1; changes <= kFreedoms && found.empty(); ++changes) {
      for (unsigned freedoms = 1; freedoms < 1u << kFreedoms; ++freedoms) {
        if (std::bitset<kFreedoms>(freedoms).count() != changes) continue;
        if (const auto flags = replace(freedoms)) found.push_back(*flags);
      }
    }
    return found;
  }

  // Plans again with some given settings left out, and reads off what the plan chose for them.
  std::optional<std::string> replace(unsigned freedoms) const {
    Settings free = given_;
    bool all_given = true;
    const auto leave_out = [&](auto& setting) { all_given &= std::exchange(setting, std::nullopt).has_value(); };
    if (freedoms & kSession) leave_out(free.session_len);
    if (freedoms & kBatch) leave_out(free.max_batch_size);
    if (freedoms & kChunk) leave_out(free.max_prefill_token_num);
    if (freedoms & kPicture) leave_out(free.max_image_tokens);
    if (freedoms & kMemory) all_given &= !std::exchange(free.rank_memory, {}).empty();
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
    const auto add = [&](const char* flag, auto value) { flags += concat(flags.empty() ? "" : " ", flag, " ", value); };
    const auto give = [&](auto& setting, const char* flag, auto value) { add(flag, *(setting = value)); };
    if (freedoms & kBatch) give(settings.max_batch_size, "--max-batch-size", plan.max_batch_size);
    if (freedoms & kChunk) give(settings.max_prefill_token_num, "--max-prefill-token-num", plan.prefill_chunk);
    if (freedoms & kPicture) give(settings.max_image_tokens, "--max-image-tokens", plan.images->tile_tokens);
    if (freedoms & kCache) {
      // An appended fraction would not outrank a given cache_tokens.
      if (given_.cache_tokens) {
        give(settings.cache_tokens, "--cache-tokens", plan.cache_tokens());
      } else {
        give(settings.cache_max_entry_count, "--cache-max-entry-count", fraction_for(plan));
      }
    }
    if (freedoms & kMemory) add("--gpu-memory", raise_memory(settings.rank_memory, plan));
    if (freedoms & kSession) {
      settings.session_len = plan.session_len;  // a fraction that was rounded down may hold a little less
      give(settings.session_len, "--session-len", fit_plan(spec_, settings, device_).session_len);
    }
    if (!settings.session_len.value_or(1) || !works(settings)) return std::nullopt;
    return flags;
  }

  // The fewest cards on which it fits as it is, by tp alone and as a pipeline. Failing those, the most cards, with
  // other settings.
  Flags other_layouts() const {
    Flags found;
    std::vector<Layout> largest;
    for (const Pipelines pipelines : {Pipelines::none, Pipelines::only}) {
      std::optional<Layout> last;
      for (const int ranks : rank_counts(spec_, given_, device_)) {
        const std::vector<Layout> layouts = plan_layouts(spec_, given_, device_, ranks, pipelines);
        const auto fits = [this](const Layout& layout) { return serves(layout.plan, given_); };
        if (const auto best = std::find_if(layouts.begin(), layouts.end(), fits); best != layouts.end()) {
          found.push_back(best->flags);
          break;
        }
        if (!layouts.empty() && (!last || ranks > last->settings.ranks())) last = layouts.front();
      }
      if (last) largest.push_back(*last);
    }
    if (!found.empty()) return found;
    for (const Layout& layout : largest) {
      const Advisor there(spec_, layout.settings, layout.device, least_context_);
      append(found, first_of(there.on_the_same_cards()), layout.flags);
    }
    return found;
  }

  const ModelSpec& spec_;
  const Settings& given_;
  const DeviceDescription& device_;
  int least_context_;
};

}  // namespace

Advice advise(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
              const std::vector<SmallerModel>& smaller) {
  const Flags useful = Advisor(spec, settings, device, useful_context(spec, settings)).suggestions(smaller);
  if (!useful.empty()) return {useful, false};
  return {Advisor(spec, settings, device, 1).suggestions(smaller), true};
}

}  // namespace turbo
