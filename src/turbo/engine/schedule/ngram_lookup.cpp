#include "turbo/engine/schedule/ngram_lookup.h"

#include <algorithm>

#include "turbo/ops/sampling.h"

namespace turbo {
namespace {

// The longer is tried first. What follows a pair of tokens is too seldom the same to be worth a draft.
constexpr int kOrders[] = {6, 3};
constexpr size_t kLeastEntries = 1 << 14, kMostEntries = 1 << 20;

}  // namespace

void NgramLookup::update(const std::vector<int32_t>& tokens) {
  if (ends_.empty()) ends_.resize(std::min(kLeastEntries + 4 * tokens.size(), kMostEntries));
  for (; length_ < static_cast<int>(tokens.size()); ++length_) {
    if (has_guess()) source_ = tokens[source_] == tokens[length_] ? source_ + 1 : 0;
    for (const int order : kOrders) {
      if (length_ >= order) entry(tokens, length_, order) = length_;
    }
  }
  if (!has_guess()) source_ = find(tokens);
}

int32_t& NgramLookup::entry(const std::vector<int32_t>& tokens, int end, int order) {
  uint64_t hash = order;
  for (int i = end - order; i < end; ++i) hash = hash * 0x9e3779b97f4a7c15u + tokens[i];
  return ends_[mix_bits(hash) % ends_.size()];
}

int NgramLookup::find(const std::vector<int32_t>& tokens) {
  for (const int order : kOrders) {
    const int end = length_ > order ? entry(tokens, length_, order) : 0;
    if (end >= order && std::equal(tokens.end() - order, tokens.end(), tokens.begin() + end - order)) return end;
  }
  return 0;
}

}  // namespace turbo
