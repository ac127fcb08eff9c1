#pragma once

#include "turbo/backends/cards.h"
#include "turbo/backends/connect.h"

namespace turbo::nccl {

// `cards` are the machine's, by ordinal.
std::unique_ptr<Group> connect_cards(const std::vector<Backend*>& backends, const std::vector<Card>& cards,
                                     const ConnectOptions& options);

}  // namespace turbo::nccl
