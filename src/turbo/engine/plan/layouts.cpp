#include "turbo/engine/plan/layouts.h"

#include <algorithm>
#include <numeric>

#include "turbo/core/error.h"
#include "turbo/engine/plan/lowering.h"
#include "turbo/engine/plan/planner.h"
#include "turbo/models/decoder.h"

namespace turbo {
namespace {

// The cards' order is changed only for this much more cache.
constexpr double kWorthReordering = 1.1;

// The given cards and a list of sizes are each for one rank, and an appended flag cannot move them.
bool is_fixed(const Settings& settings, const DeviceDescription& device) {
  return device.cards.empty() || device.cards_chosen || settings.rank_memory.size() > 1;
}

int64_t cache_of(const Layout& layout) { return layout.plan.fits ? layout.plan.cache_tokens() : 0; }

// The roomiest cards first, so that none that is needed stays idle, and a stage's cards are alike.
std::optional<Layout> by_room(const ModelSpec& spec, const Layout& in_order) {
  const std::vector<CardRoom>& cards = in_order.device.cards;
  std::vector<int> order(cards.size());
  std::iota(order.begin(), order.end(), 0);
  const auto roomier = [&](int one, int other) { return cards[one].free_bytes > cards[other].free_bytes; };
  std::stable_sort(order.begin(), order.end(), roomier);
  if (std::is_sorted(order.begin(), order.end())) return std::nullopt;

  Layout layout = in_order;
  layout.flags += layout.flags.empty() ? "--devices " : " --devices ";
  for (int rank = 0; rank < layout.settings.ranks(); ++rank) {
    layout.device.cards[rank] = cards[order[rank]];
    layout.flags += concat(rank > 0 ? "," : "", order[rank]);
  }
  layout.plan = fit_plan(spec, layout.settings, layout.device);
  return layout;
}

}  // namespace

bool can_be_cut(const ModelSpec& spec, const Settings& settings) {
  return settings.pp <= static_cast<int64_t>(spec.layers.size()) && divides_among(spec, settings.tp);
}

std::vector<int> rank_counts(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  const int given = settings.ranks(), sizes = settings.rank_memory.size(), cards = device.cards.size();
  if (is_fixed(settings, device)) {
    const int ranks = std::max(given, sizes);
    return ranks == given || (!device.cards_chosen && (cards == 0 || ranks <= cards)) ? std::vector{ranks}
                                                                                      : std::vector<int>();
  }
  std::vector<int> counts;
  for (int ranks = given; ranks <= cards; ++ranks) counts.push_back(ranks);
  if (can_be_cut(spec, settings)) return counts;
  // Then memory was not the trouble, and fewer cards are a smaller step than more.
  for (int ranks = 1; ranks < given; ++ranks) counts.insert(counts.begin() + 1, ranks);
  return counts;
}

std::vector<Layout> plan_layouts(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
                                 int ranks, Pipelines pipelines) {
  std::vector<Layout> layouts;
  const int most_stages = pipelines == Pipelines::none ? 1 : std::min<int64_t>(ranks, spec.layers.size());
  for (int pp = pipelines == Pipelines::only ? 2 : 1; pp <= most_stages; ++pp) {
    Layout layout{"", settings, device, {}};
    layout.settings.pp = pp;
    layout.settings.tp = ranks / pp;
    if (ranks % pp != 0 || !can_be_cut(spec, layout.settings)) continue;
    if (layout.settings.tp != settings.tp) layout.flags = concat("--tp ", layout.settings.tp);
    if (pp != settings.pp) layout.flags += concat(layout.flags.empty() ? "" : " ", "--pp ", pp);
    layout.plan = fit_plan(spec, layout.settings, device);
    if (!is_fixed(settings, device)) {
      const std::optional<Layout> sorted = by_room(spec, layout);
      if (sorted && cache_of(*sorted) > kWorthReordering * cache_of(layout)) layout = *sorted;
    }
    if (!layout.flags.empty()) layouts.push_back(std::move(layout));
  }
  // Of those with the longest context, the one with the fewest stages, since only tp makes one request faster.
  std::stable_sort(layouts.begin(), layouts.end(), [](const Layout& one, const Layout& other) {
    return one.plan.fits * one.plan.session_len > other.plan.fits * other.plan.session_len;
  });
  return layouts;
}

std::vector<Layout> widest_layouts(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  std::vector<int> counts = rank_counts(spec, settings, device);
  std::sort(counts.rbegin(), counts.rend());
  const int context = settings.session_len.value_or(useful_context(spec, settings));
  for (const int ranks : counts) {
    std::vector<Layout> layouts = plan_layouts(spec, settings, device, ranks, Pipelines::too);
    const auto fails = [&](const Layout& layout) { return !layout.plan.fits || layout.plan.session_len < context; };
    layouts.erase(std::remove_if(layouts.begin(), layouts.end(), fails), layouts.end());
    if (!layouts.empty()) return layouts;
  }
  return {};
}

}  // namespace turbo
