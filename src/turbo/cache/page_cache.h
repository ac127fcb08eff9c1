// Which page holds which tokens. Integers only: the pages' contents are on the device.
#pragma once

#include <cstdint>
#include <vector>

#include "turbo/cache/page_pool.h"
#include "turbo/cache/prefix_index.h"

namespace turbo {

// One sequence's pages, in the order of its tokens.
struct PageTable {
  std::vector<PageId> pages;
  int indexed = 0;  // this many come first that are in the prefix index: full, never written again, perhaps shared
};

// A view of all that decides what a sequence's pages hold.
struct Content {
  Content(const std::vector<int32_t>& ids, const std::vector<TileSpan>* spans = nullptr) : tokens(ids), tiles(spans) {}

  // Those that begin among these positions.
  std::vector<TileSpan> tiles_in(int start, int end) const;
  bool begins_like(Content other, int count) const;

  const std::vector<int32_t>& tokens;
  const std::vector<TileSpan>* tiles;  // in order; null for none
};

// Whoever holds an indexed page holds its parent too, and lets go of the deepest first. So a cached prefix is evicted
// from its end, and no page outlives its parent in the index.
class PageCache {
 public:
  // A hybrid model can resume only where it has a snapshot. With `anchored_only`, a page stays cached only for as long
  // as it or a page that follows it is anchored, and room is made by removing anchors.
  PageCache(int pages, int page_tokens, bool anchored_only = false)
      : page_tokens_(page_tokens), anchored_only_(anchored_only), pool_(pages), index_(pages), dependents_(pages) {}

  int pages_for(int token_count) const;
  // How many of the pages that `reuse` would give an empty table are in use already, and so cost nothing.
  int shared_pages(Content content, int count) const;
  // The table's indexed pages, and those that `reuse` would add to them.
  std::vector<PageId> match(const PageTable& table, Content content, int count) const;

  // Extends the table's indexed pages with those that the index has for the first `count` tokens.
  // The table's other pages must be unwritten, since they may be replaced.
  void reuse(PageTable& table, Content content, int count);
  // Adds pages until the table has room for this many tokens, evicting cached prefixes if it must.
  void grow(PageTable& table, int token_count);
  // Indexes the full pages among the first `count` tokens. Where the index has the same tokens already, the table
  // takes that page instead. The pages so replaced are returned, to be released once no step reads them.
  [[nodiscard]] std::vector<PageId> publish(PageTable& table, Content content, int count);
  // A block for any use, with one holder.
  PageId allocate();
  void release(const std::vector<PageId>& pages);
  // Of an indexed page.
  void anchor(PageId page) { ++dependents_[page]; }
  void unanchor(PageId page);

  std::vector<PageId> take_freed() { return pool_.take_freed(); }
  const PagePool& pool() const { return pool_; }
  // Throws unless every page is accounted for. The lists name a page once for each holder, and for each anchor.
  void audit(const std::vector<PageId>& held, const std::vector<PageId>& anchors = {}) const;

 private:
  Block block_at(int depth, PageId parent, Content content) const;
  Block next_block(const PageTable& table, Content content) const;
  // Takes a page out of the index, if it is there, and returns its parent.
  PageId forget(PageId page);
  void prune(PageId page);

  int page_tokens_;
  bool anchored_only_;
  PagePool pool_;
  PrefixIndex index_;
  std::vector<int> dependents_;  // of each page: its anchors, and its children in the index
};

}  // namespace turbo
