// The recurrent mixer of Qwen3.5: Gated DeltaNet, over a state of fixed size for each sequence.
#pragma once

#include <memory>
#include <string>

#include "turbo/models/sublayer.h"

namespace turbo {

bool divides_among(const DeltaNetSpec& spec, int ranks);

// The heads that each rank has.
DeltaNetShape shape_on_a_rank(const DeltaNetSpec& spec, int ranks);

std::unique_ptr<Sublayer> build_delta_net(Builder& builder, const std::string& name, const DeltaNetSpec& spec);

}  // namespace turbo
