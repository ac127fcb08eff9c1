#include "turbo/cache/page_cache.h"

#include <algorithm>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/core/math.h"

namespace turbo {

std::vector<TileSpan> Content::tiles_in(int start, int end) const {
  if (!tiles) return {};
  const auto earlier = [](const TileSpan& tile, int position) { return tile.position < position; };
  return {std::lower_bound(tiles->begin(), tiles->end(), start, earlier),
          std::lower_bound(tiles->begin(), tiles->end(), end, earlier)};
}

bool Content::begins_like(Content other, int count) const {
  return std::equal(tokens.begin(), tokens.begin() + count, other.tokens.begin()) &&
         tiles_in(0, count) == other.tiles_in(0, count);
}

int PageCache::pages_for(int token_count) const {
  return static_cast<int>(ceil_div(int64_t{token_count}, page_tokens_));
}

int PageCache::shared_pages(Content content, int count) const {
  int depth = 0;
  for (PageId page = kNoPage; depth < count / page_tokens_; ++depth) {
    page = index_.find(block_at(depth, page, content));
    if (page == kNoPage || pool_.holders(page) == 0) break;
  }
  return depth;
}

std::vector<PageId> PageCache::match(const PageTable& table, Content content, int count) const {
  std::vector<PageId> pages(table.pages.begin(), table.pages.begin() + table.indexed);
  for (int depth = table.indexed; depth < count / page_tokens_; ++depth) {
    const PageId page = index_.find(block_at(depth, pages.empty() ? kNoPage : pages.back(), content));
    if (page == kNoPage) break;
    pages.push_back(page);
  }
  return pages;
}

void PageCache::reuse(PageTable& table, Content content, int count) {
  for (; table.indexed < count / page_tokens_; ++table.indexed) {
    const PageId page = index_.find(next_block(table, content));
    if (page == kNoPage) return;
    pool_.retain(page);
    if (table.indexed < static_cast<int>(table.pages.size())) {
      pool_.release(std::exchange(table.pages[table.indexed], page));
    } else {
      table.pages.push_back(page);
    }
  }
}

void PageCache::grow(PageTable& table, int token_count) {
  while (static_cast<int>(table.pages.size()) < pages_for(token_count)) table.pages.push_back(allocate());
}

std::vector<PageId> PageCache::publish(PageTable& table, Content content, int count) {
  std::vector<PageId> replaced;
  for (; table.indexed < count / page_tokens_; ++table.indexed) {
    PageId& own = table.pages[table.indexed];
    Block block = next_block(table, content);
    if (const PageId twin = index_.find(block); twin != kNoPage) {
      pool_.retain(twin);
      replaced.push_back(std::exchange(own, twin));
    } else {
      if (block.parent != kNoPage) ++dependents_[block.parent];
      index_.insert(std::move(block), own);
      pool_.keep(own);
    }
  }
  return replaced;
}

PageId PageCache::allocate() {
  const PageId page = pool_.allocate();
  forget(page);
  return page;
}

void PageCache::release(const std::vector<PageId>& pages) {
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
    pool_.release(*page);
    prune(*page);
  }
}

void PageCache::unanchor(PageId page) {
  --dependents_[page];
  prune(page);
}

void PageCache::audit(const std::vector<PageId>& held, const std::vector<PageId>& anchors) const {
  std::vector<int> holders(pool_.total()), dependents(pool_.total());
  for (const PageId page : held) ++holders[page];
  for (const PageId page : anchors) ++dependents[page];
  pool_.audit(holders);
  for (PageId page = 0; page < pool_.total(); ++page) {
    const Block* block = index_.block_in(page);
    require(pool_.kept(page) == (block != nullptr), "the pool and the prefix index disagree about page ", page);
    require(block || holders[page] <= 1, "page ", page, " is shared, but is not in the prefix index");
    require(block || dependents_[page] == 0, "page ", page, " has dependents, but is not in the prefix index");
    require(!anchored_only_ || !block || holders[page] + dependents_[page] > 0, "page ", page, " is cached in vain");
    if (!block || block->parent == kNoPage) continue;
    ++dependents[block->parent];
    require(index_.block_in(block->parent) && holders[block->parent] >= holders[page], "page ", page,
            " has outlived its parent, page ", block->parent);
  }
  require(dependents == dependents_, "the pages' anchors and children have been miscounted");
}

Block PageCache::block_at(int depth, PageId parent, Content content) const {
  const int start = depth * page_tokens_, end = start + page_tokens_;
  return {parent, {content.tokens.begin() + start, content.tokens.begin() + end}, content.tiles_in(start, end)};
}

Block PageCache::next_block(const PageTable& table, Content content) const {
  return block_at(table.indexed, table.indexed == 0 ? kNoPage : table.pages[table.indexed - 1], content);
}

PageId PageCache::forget(PageId page) {
  const Block* block = index_.block_in(page);
  if (!block) return kNoPage;
  require(dependents_[page] == 0, "page ", page, " was evicted before what follows it");
  const PageId parent = block->parent;
  if (parent != kNoPage) --dependents_[parent];
  index_.erase(page);
  return parent;
}

// Frees a cached page that leads to no anchor, and then its parent likewise.
void PageCache::prune(PageId page) {
  if (!anchored_only_) return;
  for (; page != kNoPage && pool_.kept(page) && pool_.holders(page) + dependents_[page] == 0; page = forget(page)) {
    pool_.evict(page);
  }
}

}  // namespace turbo
