// The dense feed-forward: down(silu(gate(x)) * up(x)).
#pragma once

#include <memory>
#include <string>

#include "turbo/models/sublayer.h"

namespace turbo {

bool divides_among(const FeedForwardSpec& spec, int ranks);

std::unique_ptr<Sublayer> build_feed_forward(Builder& builder, const std::string& name, const FeedForwardSpec& spec);

}  // namespace turbo
