#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace turbo {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// Counts the holders of each page. A page is in use (it has holders), cached (it has none, but its contents are
// worth keeping), or free.
class PagePool {
 public:
  explicit PagePool(int pages);

  // A page with one holder: the one freed last, so that memory which was never touched stays so, or else the one
  // that has been cached longest. Throws if none is available.
  PageId allocate();
  // Adds a holder to a page that is in use or cached.
  void retain(PageId page);
  void release(PageId page);
  // When this page loses its last holder, it is cached and not freed.
  void keep(PageId page) { pages_[page].kept = true; }
  // Frees a cached page.
  void evict(PageId page);
  // The pages whose contents have been given up since the last call, by freeing or by eviction.
  std::vector<PageId> take_freed();

  int holders(PageId page) const { return pages_[page].holders; }
  bool kept(PageId page) const { return pages_[page].kept; }
  int total() const { return static_cast<int>(pages_.size()); }
  int cached() const { return static_cast<int>(cached_.size()); }
  int free() const { return static_cast<int>(free_.size()); }
  int available() const { return free() + cached(); }
  int in_use() const { return total() - available(); }

  // Throws unless each page has the given number of holders, and is in exactly one of the three states.
  void audit(const std::vector<int>& holders) const;

 private:
  struct Page {
    int holders = 0;
    bool kept = false;
    std::list<PageId>::iterator place;  // in `cached_`, while it is there
  };

  std::vector<Page> pages_;
  std::vector<PageId> free_;  // a stack
  std::list<PageId> cached_;  // the next to be evicted comes first
  std::vector<PageId> freed_;
};

}  // namespace turbo
