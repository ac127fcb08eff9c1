#include "turbo/cache/page_pool.h"

#include <numeric>
#include <utility>

#include "turbo/core/error.h"

namespace turbo {

PagePool::PagePool(int pages) : pages_(pages), free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

PageId PagePool::allocate() {
  require(available() > 0, "all ", total(), " pages are in use");
  if (free_.empty()) evict(cached_.front());
  const PageId page = free_.back();
  free_.pop_back();
  pages_[page].holders = 1;
  return page;
}

void PagePool::retain(PageId page) {
  Page& state = pages_[page];
  require(state.holders > 0 || state.kept, "page ", page, " was retained while it was free");
  if (state.holders++ == 0) cached_.erase(state.place);
}

void PagePool::release(PageId page) {
  Page& state = pages_[page];
  require(state.holders > 0, "page ", page, " was released while nothing held it");
  if (--state.holders > 0) return;
  if (state.kept) {
    state.place = cached_.insert(cached_.end(), page);
  } else {
    free_.push_back(page);
    freed_.push_back(page);
  }
}

void PagePool::evict(PageId page) {
  Page& state = pages_[page];
  require(state.holders == 0 && state.kept, "page ", page, " was evicted while it was not cached");
  cached_.erase(state.place);
  state.kept = false;
  free_.push_back(page);
  freed_.push_back(page);
}

std::vector<PageId> PagePool::take_freed() { return std::exchange(freed_, {}); }

void PagePool::audit(const std::vector<int>& holders) const {
  std::vector<int> listed(pages_.size());
  for (const PageId page : free_) ++listed[page];
  for (const PageId page : cached_) ++listed[page];
  for (PageId page = 0; page < total(); ++page) {
    const int counted = pages_[page].holders;
    require(counted == holders[page], "page ", page, " counts ", counted, " holders, but has ", holders[page]);
    require(listed[page] == (counted == 0 ? 1 : 0), "page ", page, " has ", counted, " holders, and is listed as ",
            "available ", listed[page], " times");
  }
}

}  // namespace turbo
