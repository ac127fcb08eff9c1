// The other ways to lay a model out on the cards that there are: tp, pp, and which card each rank takes.
#pragma once

#include "turbo/engine/plan/plan.h"

namespace turbo {

struct Layout {
  std::string flags;  // that make it of the given settings
  Settings settings;
  DeviceDescription device;
  Plan plan;
};

enum class Pipelines { none, only, too };

// Whether the model can be cut into that many stages of that many ranks, whatever the memory.
bool can_be_cut(const ModelSpec& spec, const Settings& settings);

// The numbers of ranks that a suggestion may have, in the order to try them: the given one first.
std::vector<int> rank_counts(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device);

// Every layout of that many ranks but the given one, planned, whether it fits or not. The best is first.
std::vector<Layout> plan_layouts(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
                                 int ranks, Pipelines pipelines);

// Those that fit with a useful context, on the most cards that any does.
std::vector<Layout> widest_layouts(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device);

}  // namespace turbo
