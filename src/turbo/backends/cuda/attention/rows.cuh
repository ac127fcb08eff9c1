// A block's rows of attention: whose they are, and how they are written out.
#pragma once

#include "turbo/backends/cuda/attention/quantize.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda::attention {

struct Head {
  int token;  // in the batch
  int index;
};

// A table of activations, with a row of heads for each token.
struct Heads {
  Heads(const Tensor& table, int head_dim)
      : data(table.as<Chunk>()), stride(table.stride / kChunkDims), chunks(head_dim / kChunkDims) {}

  __device__ Chunk* operator[](Head head) const { return data + (int64_t{head.token} * stride + head.index * chunks); }

  Chunk* data;
  int stride;
  int chunks;  // in a head
};

// A sequence's rows are its [tokens][query heads of one KV head], so a run of them shares its keys and spans few
// positions. Rows from `count` on repeat the last.
struct Rows {
  Rows() = default;

  // At most `most` rows, from `first` on.
  __device__ Rows(const BatchSequence& sequence, int kv_head, unsigned group, unsigned first, int most)
      : first_position(sequence.start + first / group),
        first_page(sequence.first_page),
        kv_head(kv_head),
        first_token(sequence.first_token + first / group),
        first_head(first % group),
        count(min(sequence.token_count * int(group) - int(first), most)),
        group(group) {
    last_position = first_position + token_of(most);
  }

  __device__ unsigned token_of(int row) const { return (first_head + min(row, count - 1)) / group; }
  __device__ int position_of(int row) const { return min(first_position + int(token_of(row)), last_position); }
  __device__ Head head_of(int row) const {
    return {first_token + int(token_of(row)), int(kv_head * group + (first_head + min(row, count - 1)) % group)};
  }

  int first_position, last_position;
  int first_page;
  int kv_head;
  int first_token;  // in the batch
  int first_head;   // in the group
  int count;        // 0 or less if the block has nothing to do
  unsigned group;
};

struct Output {
  struct Row {
    __device__ Chunk load_gate(int chunk) const { return gate && chunk < chunks ? gate[chunk] : Chunk{}; }

    __device__ void write(int chunk, Chunk halves, const Chunk& its_gate) const {
      if (chunk >= chunks) return;
      if (gate) {
        float values[kChunkDims], gates[kChunkDims];
        unpack(halves, values);
        unpack(its_gate, gates);
#pragma unroll
        for (int i = 0; i < kChunkDims; ++i) values[i] = __fdividef(values[i], 1 + __expf(-gates[i]));
        halves = pack(values);
      }
      out[chunk] = halves;
    }

    Chunk* out;
    const Chunk* gate;
    int chunks;  // 0 for a row past the end
  };

  Output(const Tensor& out, const Tensor& gate, int head_dim)
      : out(out, head_dim), gate(gate, head_dim), rotation(head_dim) {}

  __device__ Row row(const Rows& rows, int index) const {
    const Head head = rows.head_of(index);
    return {out[head], gate.data ? gate[head] : nullptr, index < rows.count ? out.chunks : 0};
  }

  // A quantised cache holds rotated values, whose sums are rotated back. For that, whole warps call this, with a row's
  // chunks in neighbouring lanes.
  template <int kBits>
  __device__ void write(const Rows& rows, int index, int chunk, Chunk halves) const {
    if constexpr (kBits != 16) {
      float values[kChunkDims];
      unpack(halves, values);
      rotate(values, rotation);
      halves = pack(values);
    }
    const Row to = row(rows, index);
    to.write(chunk, halves, to.load_gate(chunk));
  }

  Heads out;
  Heads gate;
  HeadRotation rotation;
};

}  // namespace turbo::cuda::attention
