#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "turbo/cache/page_pool.h"
#include "turbo/cache/tile_span.h"

namespace turbo {

// A page's worth of tokens, and the page that holds those before them. Through its parent it names a whole prefix.
struct Block {
  PageId parent = kNoPage;
  std::vector<int32_t> tokens;
  std::vector<TileSpan> tiles{};  // those that begin among them, since all images have the same placeholders

  bool operator==(const Block& other) const {
    return parent == other.parent && tokens == other.tokens && tiles == other.tiles;
  }
};

// Finds the page that holds a block. The hash only narrows the search: a hit has the same parent, tokens and tiles.
// A page must be erased before its parent is, or it would come to follow whatever the parent holds next.
class PrefixIndex {
 public:
  explicit PrefixIndex(int pages) : blocks_(pages) {}

  // kNoPage if there is none.
  PageId find(const Block& block) const;
  // Neither the block nor the page may be in the index yet.
  void insert(Block block, PageId page);
  // Ignores a page that is not in the index.
  void erase(PageId page);
  // Null if the page is not in the index.
  const Block* block_in(PageId page) const { return blocks_[page]; }

 private:
  struct Hash {
    size_t operator()(const Block& block) const;
  };

  std::unordered_map<Block, PageId, Hash> pages_;
  std::vector<const Block*> blocks_;  // for each page, its key in `pages_`
};

}  // namespace turbo
