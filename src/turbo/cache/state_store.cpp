#include "turbo/cache/state_store.h"

#include <algorithm>
#include <utility>

#include "turbo/core/error.h"

namespace turbo {

void StateStore::make_room(int blocks) {
  // An exhaustive search is cheap, since snapshots are large and so few.
  const auto less_useful = [this](const auto& first, const auto& second) {
    return std::pair(first.second.pins > 0, usefulness(first.second)) <
           std::pair(second.second.pins > 0, usefulness(second.second));
  };
  while (cache_.pool().free() < blocks && snapshot_blocks() > pinned_blocks()) {
    cache_.release(remove(std::min_element(snapshots_.begin(), snapshots_.end(), less_useful)->first));
  }
}

int StateStore::resumable_pages(const std::vector<PageId>& prefix) const {
  const auto has_snapshot = [this](PageId page) { return published_.count(page) > 0; };
  return static_cast<int>(prefix.rend() - std::find_if(prefix.rbegin(), prefix.rend(), has_snapshot));
}

SnapshotId StateStore::claim(PageId page, bool passing) {
  const SnapshotId id = published_.at(page);
  Snapshot& snapshot = snapshots_.at(id);
  pin(snapshot);
  if (passing && snapshot.worth != Worth::shared) {
    snapshot.worth = std::exchange(snapshot.passed, true) ? Worth::shared : Worth::spare;
  }
  return id;
}

void StateStore::renew(PageId page, Worth worth) {
  const auto found = published_.find(page);
  if (found == published_.end()) return;
  Snapshot& snapshot = snapshots_.at(found->second);
  snapshot.worth = std::max(snapshot.worth, worth);
  snapshot.last_used = now_;
}

std::vector<PageId> StateStore::reserve(std::optional<SnapshotId>& source) {
  ++now_;
  if (!source) return allocate();
  const Snapshot& snapshot = snapshots_.at(*source);
  // A conversation's last snapshot must not take the place that its next one needs.
  const bool in_the_way = snapshot.worth == Worth::spare && room_for_snapshots(snapshot.depth, Worth::named) < 2;
  if (snapshot.pins > 1 || (available() >= state_blocks_ && !in_the_way)) return allocate();
  const SnapshotId id = *std::exchange(source, std::nullopt);
  unpin(id);
  return remove(id);
}

std::optional<SnapshotId> StateStore::create(int depth, Worth worth) {
  if (room_for_snapshots(depth, worth) == 0) return std::nullopt;
  Snapshot snapshot{allocate(), depth, worth};
  pin(snapshot);
  snapshots_.emplace(next_id_, std::move(snapshot));
  return next_id_++;
}

void StateStore::unpin(SnapshotId id) {
  Snapshot& snapshot = snapshots_.at(id);
  require(snapshot.pins > 0, "snapshot ", id, " was unpinned while nothing pinned it");
  pinned_ -= --snapshot.pins == 0;
  snapshot.last_used = now_;
}

void StateStore::publish(SnapshotId id, PageId page) {
  if (!holds(id)) return;
  Snapshot& snapshot = snapshots_.at(id);
  if (published_.emplace(page, id).second) {
    snapshot.page = page;
    cache_.anchor(page);
  } else {
    renew(page, snapshot.worth);
    drop(id);
  }
}

void StateStore::drop(SnapshotId id) {
  if (holds(id)) cache_.release(remove(id));
}

void StateStore::audit(std::vector<PageId> held, const std::vector<SnapshotId>& pins,
                       const std::vector<SnapshotId>& unpublished) const {
  std::vector<PageId> anchors;
  int pinned = 0;
  for (const auto& [id, snapshot] : snapshots_) {
    held.insert(held.end(), snapshot.blocks.begin(), snapshot.blocks.end());
    const auto found = std::count(pins.begin(), pins.end(), id);
    require(snapshot.pins == found, "snapshot ", id, " counts ", snapshot.pins, " pins, but has ", found);
    pinned += found > 0;
    if (snapshot.page == kNoPage) {
      require(std::count(unpublished.begin(), unpublished.end(), id) == 1, "snapshot ", id, " has lost its sequence");
    } else {
      anchors.push_back(snapshot.page);
    }
  }
  require(pinned == pinned_ && anchors.size() == published_.size(), "the snapshots have been miscounted");
  cache_.audit(held, anchors);
}

// The work that a hit would save for each block that the snapshot and its pages take, weighted by how likely a hit is.
double StateStore::usefulness(int depth, Worth worth, int64_t last_used) const {
  const double saving = static_cast<double>(depth) / (depth + state_blocks_);
  return saving * static_cast<int>(worth) / static_cast<double>(1 + now_ - last_used);
}

double StateStore::usefulness(const Snapshot& snapshot) const {
  return usefulness(snapshot.depth, snapshot.worth, snapshot.last_used);
}

// How many such new ones could be taken without evicting a more useful one.
int StateStore::room_for_snapshots(int depth, Worth worth) const {
  const double least = usefulness(depth, worth, now_);
  int room = cache_.pool().free() / state_blocks_;
  for (const auto& [id, snapshot] : snapshots_) room += snapshot.pins == 0 && usefulness(snapshot) <= least;
  return room;
}

void StateStore::pin(Snapshot& snapshot) { pinned_ += snapshot.pins++ == 0; }

std::vector<PageId> StateStore::allocate() {
  make_room(state_blocks_);
  std::vector<PageId> blocks(state_blocks_);
  for (PageId& block : blocks) block = cache_.allocate();
  return blocks;
}

std::vector<PageId> StateStore::remove(SnapshotId id) {
  Snapshot snapshot = std::move(snapshots_.extract(id).mapped());
  require(snapshot.pins == 0, "snapshot ", id, " was given up while a step was copying it");
  if (snapshot.page != kNoPage) {
    published_.erase(snapshot.page);
    cache_.unanchor(snapshot.page);
  }
  return std::move(snapshot.blocks);
}

}  // namespace turbo
