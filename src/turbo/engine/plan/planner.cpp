#include "turbo/engine/plan/planner.h"

#include <algorithm>
#include <cmath>

#include "turbo/core/error.h"
#include "turbo/engine/plan/sizer.h"

namespace turbo {
namespace {

// Pinned memory cannot be swapped out, so the embedding leaves this much of the host's for all else.
constexpr int64_t kHostReserve = kGiB;
// The best split depends on the workspace, and what is lowered depends on the split. They settle within a few rounds.
constexpr int kSplitRounds = 4;
// A split may give up the rest of the largest cache, to even out the stages' times.
constexpr double kNearlyAsLarge = 0.95;

class Planner {
 public:
  Planner(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device)
      : spec_(spec), settings_(settings), device_(device), census_(spec, settings, device.kind) {}

  // The embedding goes to the host before any setting gives way, since that costs only a row over the bus a token.
  Plan plan() const {
    Plan on_device = with_best_split(false);
    const bool movable = census_.stage(on_device.stages.front().layers).weights.looked_up_bytes() > 0;
    if (device_.kind != BackendKind::cuda || !movable || device_.host_bytes == 0) return on_device;
    Plan on_host = with_best_split(true);
    if (on_device.fits && merit(on_host, spec_) <= merit(on_device, spec_)) return on_device;

    int64_t needed = on_host.loading_bytes + kHostReserve;
    for (const StagePlan& stage : on_host.stages)
      needed += on_host.tp * stage.host_embedding_bytes + stage.staging_bytes;
    if (needed <= device_.host_bytes) return on_host;
    const std::string why = concat("The input embedding could leave the card if the host had ", format_bytes(needed),
                                   " of memory available, but it has ", format_bytes(device_.host_bytes), ".");
    if (on_device.fits) {
      on_device.notes.push_back(why);
    } else if (on_host.fits) {
      on_device.refusal += " " + why;
    }
    return on_device;
  }

 private:
  Plan with_best_split(bool embedding_on_host) const {
    const auto sizer = [&](const Split& split) {
      return Sizer(spec_, settings_, device_, census_, split, embedding_on_host);
    };
    const int depth = spec_.layers.size(), stages = settings_.pp;
    Split equal;
    for (int stage = 0; stage < stages; ++stage) equal.push_back(share_of(depth, {stage, stages}));
    const Sizer first = sizer(equal);
    if (stages == 1) return first.fit();

    std::vector<Split> tried;
    Plan latest = first.wanted_plan(), best;
    while (tried.size() < kSplitRounds) {
      const Split split = roomiest_split(depth, stages, first.capacity(latest));
      if (std::count(tried.begin(), tried.end(), split) > 0) break;
      latest = sizer(tried.emplace_back(split)).fit();
      if (!best.fits || std::pair(merit(latest, spec_), latest.pages) > std::pair(merit(best, spec_), best.pages)) {
        best = latest;
      }
    }
    if (!best.fits) return best;

    // No setting gives way for this, and no cache of a given size.
    const double share = settings_.cache_tokens ? 1 : kNearlyAsLarge;
    const double least = std::max<double>(std::ceil(share * best.pages), first.needed_pages(best.session_len));
    const StageMeasure pages = first.capacity(best);
    const auto time = [&](int stage, Range run) { return pages(stage, run) < least ? INFINITY : time_of(stage, run); };
    const Plan even = sizer(evenest_split(depth, stages, time)).fit();
    return merit(even, spec_) >= merit(best, spec_) && even.pages >= least ? even : best;
  }

  // As the bytes that a step reads. The head counts half, since a step that only prefills does not read it.
  double time_of(int stage, Range run) const {
    return census_.layers(run).weights_bytes + (stage + 1 == settings_.pp ? census_.head_bytes() / 2 : 0);
  }

  const ModelSpec& spec_;
  const Settings& settings_;
  const DeviceDescription& device_;
  Census census_;
};

}  // namespace

Plan fit_plan(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  const Plan whole = Planner(spec, settings, device).plan();
  const int context = whole.fits ? whole.session_len : 0;
  if (!spec.vision || !settings.optional_encoder || context >= useful_context(spec, settings)) return whole;

  ModelSpec text = spec;
  text.vision.reset();
  Plan plan = Planner(text, settings, device).plan();
  if (!plan.fits) return whole.fits ? whole : plan;
  if (plan.session_len <= context) return whole;
  plan.notes.insert(plan.notes.begin(),
                    concat("The vision encoder is left out, so images will be refused: beside it, ",
                           whole.fits ? concat("the context would be ", context, " tokens") : "the model does not fit",
                           ". Giving max_image_tokens keeps it."));
  return plan;
}

}  // namespace turbo
