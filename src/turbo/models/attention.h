// The mixer of Llama and its kin: grouped-query attention with RoPE, over the paged cache.
#pragma once

#include <memory>
#include <string>

#include "turbo/models/sublayer.h"

namespace turbo {

bool divides_among(const AttentionSpec& spec, int ranks);

std::unique_ptr<Sublayer> build_attention(Builder& builder, const std::string& name, const AttentionSpec& spec);

}  // namespace turbo
