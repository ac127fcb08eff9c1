// The two problems that flash attention solves: a prompt's, over the cache, and a picture's, over tables of patches.
//
// Each cuts its rows into tiles of kRows, which `find_rows` describes when a whole warp asks. A run of keys is first
// looked up with `page_of`, which may take a load, and then gives the address of each chunk of its slabs.
#pragma once

#include "turbo/backends/cuda/attention/rows.cuh"
#include "turbo/backends/cuda/attention/softmax.cuh"

namespace turbo::cuda::attention {

template <int kStoredDim, int kCacheBits>
class Prompts {
 public:
  static constexpr int kDim = kStoredDim, kBits = kCacheBits;
  // Keys past a sequence's end lie in its last page, so they may be read, to be masked later.
  static constexpr bool kPadded = true;

  struct Run {
    __device__ bool holds(unsigned, unsigned) const { return true; }
    __device__ const Chunk* at(unsigned slab, unsigned place) const { return first + place + slab * kSlabChunks; }

    const Chunk* first;
  };

  explicit Prompts(const Attention& op)
      : queries(op.queries, kDim),
        output(op.out, op.gate, op.cache.head_dim),
        scoring(op.scale, op.window),
        pages_(op.cache),
        sequences_(op.batch.sequences.as<BatchSequence>()),
        tables_(op.batch.pages.as<int32_t>()),
        first_sequence_(op.batch.decoding),
        sequence_count_(op.batch.sequences.rows),
        tokens_(op.queries.rows),
        kv_heads_(op.cache.kv_heads),
        group_(op.heads / op.cache.kv_heads) {}

  template <int kRows>
  int tiles() const {
    return first_tile<kRows>(sequence_count_, tokens_) * kv_heads_;
  }

  // Tiles are ordered [rows][KV heads]. Later rows see more keys, so kernels start from the last.
  template <int kRows>
  __device__ Rows find_rows(unsigned index) const {
    const int tile = index / kv_heads_;
    int owner = first_sequence_;
#pragma unroll 1
    for (int first = owner + 1; first < sequence_count_; first += kWarp) {
      const int later = first + lane_id();
      const bool begun = later < sequence_count_ && first_tile<kRows>(later, sequences_[later].first_token) <= tile;
      owner += __popc(__ballot_sync(kAllLanes, begun));
    }
    const BatchSequence sequence = sequences_[owner];
    return Rows(sequence, index % kv_heads_, group_, (tile - first_tile<kRows>(owner, sequence.first_token)) * kRows,
                kRows);
  }

  __device__ int page_of(const Rows& rows, int key) const {
    return tables_[rows.first_page + unsigned(min(key, rows.last_position)) / kPageTokens];
  }
  __device__ Run keys(const Rows& rows, int page, unsigned key) const {
    return {pages_.template keys<kBits>(page, rows.kv_head, key % kPageTokens)};
  }
  __device__ Run values(const Rows& rows, int page, unsigned key) const {
    return {keys(rows, page, key).first + kKeysToValues<kDim, kBits>};
  }

  Heads queries;
  Output output;
  Scoring scoring;

 private:
  // The tiles of all sequences are numbered in one series, with a gap of at most one between two sequences.
  template <int kRows>
  __host__ __device__ int first_tile(int sequence, int first_token) const {
    return int64_t{first_token - first_sequence_} * group_ / kRows + sequence - first_sequence_;
  }

  Pages<kDim> pages_;
  const BatchSequence* sequences_;
  const int32_t* tables_;
  int first_sequence_;  // and its first token, since each sequence before it has one
  int sequence_count_;
  int tokens_;
  int kv_heads_;
  int group_;
};

// Every query stands at the position of its picture's last key, and so sees them all.
template <int kPaddedDim>
class Patches {
 public:
  static constexpr int kDim = kPaddedDim, kBits = 16;
  static constexpr bool kPadded = false;

  struct Run {
    static constexpr int kDimSlabs = ceil_div(kDim, kSlabDims);

    static __device__ int chunk_of(unsigned slab, unsigned place) {
      return slab % kDimSlabs * kRowChunks + chunk_at(place);
    }
    __device__ bool holds(unsigned slab, unsigned place) const { return chunk_of(slab, place) < chunks; }
    __device__ const Chunk* at(unsigned slab, unsigned place) const {
      return first + ((slab / kDimSlabs * kSlabRows + key_at(place)) * stride + chunk_of(slab, place));
    }

    const Chunk* first;
    int stride, chunks;
  };

  Patches(const PatchAttention& op, int head_dim)
      : queries(op.queries, head_dim),
        output(op.out, {}, head_dim),
        scoring(op.scale, 0),
        keys_(op.keys, head_dim),
        values_(op.values, head_dim),
        pictures_(op.tiles),
        heads_(op.heads),
        query_count_(op.queries.rows / op.tiles),
        key_count_(op.keys.rows / op.tiles) {}

  template <int kRows>
  int tiles() const {
    return pictures_ * heads_ * ceil_div(query_count_, kRows);
  }

  // Tiles are ordered [pictures][heads][rows], so those that run together share their keys in L2.
  template <int kRows>
  __device__ Rows find_rows(unsigned index) const {
    const unsigned per_head = ceil_div(query_count_, kRows), head = index / per_head, picture = head / heads_;
    BatchSequence sequence{};
    sequence.first_token = picture * query_count_;
    sequence.token_count = query_count_;
    sequence.first_page = picture * key_count_;
    Rows rows(sequence, head % heads_, 1, index % per_head * kRows, kRows);
    rows.first_position = rows.last_position = key_count_ - 1;
    return rows;
  }

  // A picture is one page, which is known by its first row.
  __device__ int page_of(const Rows& rows, int) const { return rows.first_page; }
  __device__ Run keys(const Rows& rows, int page, int key) const { return run_of(keys_, {page + key, rows.kv_head}); }
  __device__ Run values(const Rows& rows, int page, int key) const {
    return run_of(values_, {page + key, rows.kv_head});
  }

  Heads queries;
  Output output;
  Scoring scoring;

 private:
  static __device__ Run run_of(const Heads& table, Head first) { return {table[first], table.stride, table.chunks}; }

  Heads keys_, values_;
  int pictures_, heads_;
  int query_count_, key_count_;  // of a picture
};

}  // namespace turbo::cuda::attention
