#include "turbo/cache/prefix_index.h"

#include <string_view>
#include <utility>

#include "turbo/core/error.h"

namespace turbo {

size_t PrefixIndex::Hash::operator()(const Block& block) const {
  const std::string_view bytes(reinterpret_cast<const char*>(block.tokens.data()),
                               block.tokens.size() * sizeof(int32_t));
  size_t hash = std::hash<std::string_view>()(bytes) + static_cast<size_t>(block.parent);
  for (const TileSpan& tile : block.tiles) {
    for (const uint8_t byte : tile.key.digest) hash = hash * 31 + byte;
  }
  return hash;
}

PageId PrefixIndex::find(const Block& block) const {
  const auto found = pages_.find(block);
  return found == pages_.end() ? kNoPage : found->second;
}

void PrefixIndex::insert(Block block, PageId page) {
  require(!blocks_[page], "page ", page, " is already in the prefix index");
  const auto [entry, is_new] = pages_.emplace(std::move(block), page);
  require(is_new, "page ", page, " repeats page ", entry->second, " of the prefix index");
  blocks_[page] = &entry->first;
}

void PrefixIndex::erase(PageId page) {
  if (const Block* block = std::exchange(blocks_[page], nullptr)) pages_.erase(pages_.find(*block));
}

}  // namespace turbo
