// A feed-forward that is a mixture of experts, with or without one that all tokens share.
#pragma once

#include <memory>
#include <string>

#include "turbo/models/sublayer.h"

namespace turbo {

bool divides_among(const ExpertsSpec& spec, int ranks);

// `spec` has experts.
std::unique_ptr<Sublayer> build_experts(Builder& builder, const std::string& name, const FeedForwardSpec& spec);

}  // namespace turbo
