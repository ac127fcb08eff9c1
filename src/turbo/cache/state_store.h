// Which blocks hold a hybrid model's recurrent states, and the snapshots of them. Integers only.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "turbo/cache/page_cache.h"

namespace turbo {

using SnapshotId = int64_t;  // never reused, so the id of one that was evicted names nothing

// How likely a snapshot is to be resumed from, as a weight.
enum class Worth {
  spare = 1,    // taken at an interval, or left behind by a conversation that has gone on
  named = 4,    // where a request expects the next to go on
  shared = 16,  // several prompts have gone on from there
};

// A snapshot is a copy of a state at the end of a page. It is evictable unless it is pinned, which it is while a step
// copies it. Once it is published it anchors that page, so evicting it also frees the pages that led only to it.
// For a model with no state it holds nothing, and leaves eviction to the page cache.
class StateStore {
 public:
  // The cache must outlive it.
  StateStore(PageCache& cache, int state_blocks) : cache_(cache), state_blocks_(state_blocks) {}
  StateStore(const StateStore&) = delete;

  int snapshot_blocks() const { return static_cast<int>(snapshots_.size()) * state_blocks_; }
  int pinned_blocks() const { return pinned_ * state_blocks_; }
  // The blocks of the pool that are free or can be evicted.
  int available() const { return cache_.pool().available() + snapshot_blocks() - pinned_blocks(); }
  // Evicts snapshots, the least useful first, until the page cache can give out that many blocks.
  void make_room(int blocks);

  // How many pages of a prefix lead to its last snapshot.
  int resumable_pages(const std::vector<PageId>& prefix) const;
  // Pins the snapshot at the end of a page, for a sequence that resumes from it and holds that page.
  // `passing` says that the sequence will take a later one.
  SnapshotId claim(PageId page, bool passing);
  // Counts the snapshot at the end of a page, if there is one, as just used, and as worth at least this.
  void renew(PageId page, Worth worth);
  // The blocks of a new sequence's state. `source` is what it has claimed, if anything. When there is too little room
  // for a copy, the snapshot itself becomes the state, and `source` is reset.
  std::vector<PageId> reserve(std::optional<SnapshotId>& source);

  // A pinned snapshot for a state after that many pages. None if it would evict a more useful one.
  std::optional<SnapshotId> create(int depth, Worth worth);
  void unpin(SnapshotId id);
  // These two take an unpublished snapshot, and ignore one that has been evicted.
  void publish(SnapshotId id, PageId page);
  void drop(SnapshotId id);

  bool holds(SnapshotId id) const { return snapshots_.count(id) > 0; }
  const std::vector<PageId>& blocks_of(SnapshotId id) const { return snapshots_.at(id).blocks; }

  // As PageCache::audit, to which it adds its own blocks. `pins` names a snapshot once for each pin.
  void audit(std::vector<PageId> held, const std::vector<SnapshotId>& pins,
             const std::vector<SnapshotId>& unpublished) const;

 private:
  struct Snapshot {
    std::vector<PageId> blocks;
    int depth = 0;  // in pages
    Worth worth = Worth::spare;
    int64_t last_used = 0;
    int pins = 0;
    bool passed = false;
    PageId page = kNoPage;  // until it is published
  };

  double usefulness(int depth, Worth worth, int64_t last_used) const;
  double usefulness(const Snapshot& snapshot) const;
  int room_for_snapshots(int depth, Worth worth) const;
  void pin(Snapshot& snapshot);
  std::vector<PageId> allocate();
  // Returns its blocks, which are still held.
  std::vector<PageId> remove(SnapshotId id);

  PageCache& cache_;
  int state_blocks_;
  std::map<SnapshotId, Snapshot> snapshots_;
  std::unordered_map<PageId, SnapshotId> published_;
  int pinned_ = 0;
  SnapshotId next_id_ = 0;
  int64_t now_ = 0;  // time is counted in admissions
};

}  // namespace turbo
