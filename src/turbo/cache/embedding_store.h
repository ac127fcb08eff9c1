// Which rows of a fixed table hold the embeddings of which tile. Integers only: the table is on the device.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "turbo/cache/tile_span.h"

namespace turbo {

// Neighbouring tokens whose embeddings lie in neighbouring rows of the table.
struct EmbeddingRun {
  int token = 0;
  int row = 0;
  int count = 0;
};

// The table is given out in blocks, so it cannot fragment. A tile loses its front before its tail, which is the part
// that a prompt still needs when the prefix cache has supplied its whole pages.
// Steps run in order, so a block may pass on as soon as the last step that reads it has been scheduled.
class EmbeddingStore {
 public:
  EmbeddingStore(int blocks, int block_rows);

  int capacity() const { return capacity_; }  // in blocks
  int blocks_for(int tokens) const;

  // Whether it has the tile's tokens from `first` on.
  bool holds(const TileKey& key, int first) const;
  // Gives all of a tile's tokens rows, evicting tiles that are not `wanted`. Those that are, this one among them, must
  // fit together when whole.
  void insert(const TileSpan& tile, const std::set<TileKey>& wanted);
  void erase(const TileKey& key);
  // Counts a tile as just used, and its tokens from `tail` on, if there are any, as its tail.
  void touch(const TileSpan& tile, int tail);
  // Appends where `count` tokens from `first` on lie, numbering them from `number`.
  void locate(const TileKey& key, int first, int count, int number, std::vector<EmbeddingRun>& runs) const;

  // Throws unless every block is accounted for.
  void audit() const;

 private:
  struct Entry {
    std::vector<int> blocks;
    int first = 0;  // the blocks before this one have been evicted
    int tail = 0;   // likewise an index of `blocks`
    int64_t last_used = 0;
  };

  void evict(const std::set<TileKey>& wanted);
  void free_up_to(Entry& entry, int end);

  int capacity_;
  int block_rows_;
  std::set<int> free_;  // the lowest go first, which keeps runs long
  std::map<TileKey, Entry> entries_;
  int64_t now_ = 0;  // time is counted in insertions
};

}  // namespace turbo
