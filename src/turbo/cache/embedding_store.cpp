#include "turbo/cache/embedding_store.h"

#include <algorithm>

#include "turbo/core/error.h"
#include "turbo/core/math.h"

namespace turbo {
namespace {

constexpr int64_t kTailLifetimes = 16;  // a tail is kept this many times as long as a front

}  // namespace

EmbeddingStore::EmbeddingStore(int blocks, int block_rows) : capacity_(blocks), block_rows_(block_rows) {
  for (int block = 0; block < blocks; ++block) free_.insert(block);
}

int EmbeddingStore::blocks_for(int tokens) const { return ceil_div(tokens, block_rows_); }

bool EmbeddingStore::holds(const TileKey& key, int first) const {
  const auto found = entries_.find(key);
  return found != entries_.end() && found->second.first <= first / block_rows_;
}

void EmbeddingStore::insert(const TileSpan& tile, const std::set<TileKey>& wanted) {
  erase(tile.key);
  const int count = blocks_for(tile.tokens);
  while (static_cast<int>(free_.size()) < count) evict(wanted);
  const auto last = std::next(free_.begin(), count);
  entries_[tile.key] = {{free_.begin(), last}, 0, count, ++now_};
  free_.erase(free_.begin(), last);
}

void EmbeddingStore::erase(const TileKey& key) {
  auto node = entries_.extract(key);
  if (node) free_up_to(node.mapped(), node.mapped().blocks.size());
}

void EmbeddingStore::touch(const TileSpan& tile, int tail) {
  Entry& entry = entries_.at(tile.key);
  entry.last_used = now_;
  if (tail < tile.tokens) entry.tail = std::max(tail, 0) / block_rows_;
}

void EmbeddingStore::locate(const TileKey& key, int first, int count, int number,
                            std::vector<EmbeddingRun>& runs) const {
  require(holds(key, first), "embeddings were asked for after their eviction");
  const std::vector<int>& blocks = entries_.at(key).blocks;
  for (int done = 0; done < count;) {
    const int offset = (first + done) % block_rows_;
    const EmbeddingRun run{number + done, blocks.at((first + done) / block_rows_) * block_rows_ + offset,
                           std::min(count - done, block_rows_ - offset)};
    EmbeddingRun* before = runs.empty() ? nullptr : &runs.back();
    if (before && before->token + before->count == run.token && before->row + before->count == run.row) {
      before->count += run.count;
    } else {
      runs.push_back(run);
    }
    done += run.count;
  }
}

void EmbeddingStore::audit() const {
  std::vector<int> blocks(free_.begin(), free_.end());
  for (const auto& [key, entry] : entries_) {
    blocks.insert(blocks.end(), entry.blocks.begin() + entry.first, entry.blocks.end());
  }
  std::sort(blocks.begin(), blocks.end());
  require(
      static_cast<int>(blocks.size()) == capacity_ && std::adjacent_find(blocks.begin(), blocks.end()) == blocks.end(),
      "a block of embeddings has been lost or given out twice");
}

// An exhaustive search is cheap beside the encoding that it makes room for.
void EmbeddingStore::evict(const std::set<TileKey>& wanted) {
  auto victim = entries_.end();
  int64_t stalest = 0;
  for (auto each = entries_.begin(); each != entries_.end(); ++each) {
    const Entry& entry = each->second;
    const int64_t staleness = (1 + now_ - entry.last_used) * (entry.first < entry.tail ? kTailLifetimes : 1);
    if (staleness <= stalest || wanted.count(each->first)) continue;
    victim = each;
    stalest = staleness;
  }
  require(victim != entries_.end(), "more embeddings are wanted than ", capacity_, " blocks hold");
  Entry& entry = victim->second;
  const int size = static_cast<int>(entry.blocks.size());
  free_up_to(entry, entry.first < entry.tail ? entry.tail : size);
  if (entry.first == size) entries_.erase(victim);
}

void EmbeddingStore::free_up_to(Entry& entry, int end) {
  for (; entry.first < end; ++entry.first) free_.insert(entry.blocks[entry.first]);
}

}  // namespace turbo
