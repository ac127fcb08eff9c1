// DeltaNet over many tokens, in chunks of 64, on tensor cores.
//
// Let a chunk's tokens be the rows of Q, K and V, let S be the state before it, and g[i] the product of its decays up
// to token i. The deltas D of all its tokens then solve one triangular system:
//
//   (I + A) D = beta (V - g K S)    where A[i][j] = beta[i] (k[i] . k[j]) g[i] / g[j]  for j < i
//   read      = g Q S + P D         where P[i][j] = (q[i] . k[j]) g[i] / g[j]          for j <= i
//   S         = g[last] S + (K g[last] / g)^T D
//
// `prepare` does all that needs no state, for all chunks at once. `scan` carries the state through them, in fp32
// registers. `finish` applies the gated norm. They take the chunks in rounds, so that the scratch buffer stays small.
#include <algorithm>

#include "turbo/backends/cuda/delta_net/layer.cuh"
#include "turbo/backends/cuda/mma.cuh"
#include "turbo/ops/cuda_layout.h"

namespace turbo::cuda::delta_net {
namespace {

constexpr int kChunk = CudaDeltaNetLayout::kChunkTokens;
constexpr int kTile = MmaTile::kRows;                                                // a warp's sums are kTile x kTile
constexpr int kWarps = 8, kThreads = kWarps * kWarp, kWarpTokens = kChunk / kWarps;  // of `prepare` and `finish`
constexpr int kScanThreads = kDim / kTile * kWarp;

// The state and the deltas enter products as fp16. Scaled by this they may reach 4 million, and what the smallest lose
// lies far below the norm's epsilon.
constexpr float kValueScale = 0x1p-6f;
// A stronger decay leaves nothing either, and would cost the sums of logarithms their precision.
constexpr float kLeastLogDecay = -30;

// An fp16 operand whose products run along Depth, in pieces of eight. Eight lanes load together: on Volta one piece of
// eight rows, and later four pieces of two rows. In global memory, those lie together too.
template <int Rows, int Depth, bool Shared = false>
struct Operand {
  __device__ uint4& piece(unsigned row, unsigned index) { return pieces[place(row, index)]; }
  __device__ const uint4& piece(unsigned row, unsigned index) const { return pieces[place(row, index)]; }

  template <class T>
  __device__ T& at(int row, int depth) {
    return *reinterpret_cast<T*>(reinterpret_cast<half*>(&piece(row, depth / 8)) + depth % 8);
  }

  __device__ static unsigned place(unsigned row, unsigned index) {
    constexpr bool kByPiece = Shared || kArch == 70;
    return kByPiece ? index * kPitch + row : index / 4 * 4 * Rows + row / 2 * 8 + index % 4 * 2 + row % 2;
  }

  static constexpr int kPitch = Shared ? Rows + 2 : Rows;  // the padding spreads a fragment over the banks
  uint4 pieces[Depth / 8 * kPitch];
};

template <int Rows, int Depth>
using SharedOperand = Operand<Rows, Depth, true>;

// What `prepare` leaves of one chunk and value head.
struct Chunk {
  Operand<2 * kChunk, kDim> keys_and_queries;  // only in the first of the heads that share them
  Operand<2 * kChunk, kChunk> mixers;          // (I + A)^-1 beta, then P
  Operand<kDim, kChunk> decayed_keys;          // (K g[last] / g)^T
  float values[kChunk][kDim];                  // V, which `scan` replaces with the read-out
  float decays[kChunk];                        // g
};
static_assert(sizeof(Chunk) == CudaDeltaNetLayout::kChunkBytes);

// The chunks of a step are numbered so that a sequence's first follows from its own entry in the batch. That leaves
// at most one number unused after each sequence.
struct Round {
  struct Place {
    int sequence;  // in the batch
    int offset;    // of the chunk's first token; not below token_count if the number is unused
  };

  // That of the round's chunk `index`.
  __device__ Place place(const BatchSequence* sequences, int index) const {
    const auto first_of = [&](int i) { return (sequences[i].first_token - decoding) / kChunk + i - decoding; };
    int low = decoding, high = sequence_count - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_of(middle) <= first + index) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return {low, (first + index - first_of(low)) * kChunk};
  }

  __device__ Chunk& chunk(int index, int head) const { return chunks[head * count + index]; }

  Chunk* chunks;
  int first, count;
  int decoding, sequence_count;
};

// A warp's kTile rows of an operand, in registers.
template <int Depth>
struct Rows {
  template <int Count, bool Shared>
  __device__ Rows(const Operand<Count, Depth, Shared>& operand, int first_row) {
    // A lane's pieces lie as far apart as lane 0's, so one address serves them all.
    const uint4* first = &operand.piece(first_row + MmaTile::a_row(lane_id(), 0), MmaTile::a_chunk(lane_id(), 0));
#pragma unroll
    for (int step = 0; step < Depth / MmaTile::kDepth; ++step) {
#pragma unroll
      for (int i = 0; i < MmaTile::kAChunks; ++i) {
        const int piece = step * MmaTile::kDepth / 8 + MmaTile::a_chunk(0, i);
        steps[step][i] = first[operand.place(MmaTile::a_row(0, i), piece)];
      }
    }
  }

  uint4 steps[Depth / MmaTile::kDepth][MmaTile::kAChunks];
};

// A warp's kTile x kTile sums.
struct Tile {
  static constexpr int kStrips = kTile / MmaTile::kColumns;

  // sums[r][c] += rows[r] . columns[first_column + c]
  template <int Depth, int Count>
  __device__ void add(const Rows<Depth>& rows, const SharedOperand<Count, Depth>& columns, int first_column = 0) {
#pragma unroll
    for (int step = 0; step < Depth / MmaTile::kDepth; ++step) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const int column = first_column + strip * MmaTile::kColumns + MmaTile::b_column(lane_id());
        uint4 b[MmaTile::kBChunks];
#pragma unroll
        for (int i = 0; i < MmaTile::kBChunks; ++i) {
          b[i] = columns.piece(column, step * MmaTile::kDepth / 8 + MmaTile::b_chunk(lane_id(), i));
        }
        MmaTile::multiply(sums[strip], rows.steps[step], b);
      }
    }
  }

  // Calls visit(row, column, left, right) for each of this lane's pairs of neighbouring sums.
  template <class Visit>
  __device__ void for_each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < MmaTile::kSums; i += 2) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        visit(MmaTile::sum_row(lane_id(), i), strip * MmaTile::kColumns + MmaTile::sum_column(lane_id(), i),
              sums[strip][i], sums[strip][i + 1]);
      }
    }
  }

  // As the columns of a later product, which runs along this tile's rows.
  template <int Depth>
  __device__ void share(SharedOperand<kTile, Depth>& columns, int first_row) {
    for_each_pair([&](int row, int column, float left, float right) {
      columns.template at<half>(column, first_row + row) = __float2half(left);
      columns.template at<half>(column + 1, first_row + row) = __float2half(right);
    });
  }

  MmaTile::Sums sums[kStrips] = {};
};

struct Gates {
  float beta[kChunk];
  float log_decay[kChunk];  // of g

  // One warp's work. Tokens past the sequence's end neither write nor decay.
  __device__ void compute(const Head& head, int first_offset) {
    float before = 0;
#pragma unroll
    for (int first = 0; first < kChunk; first += kWarp) {
      const int token = first + lane_id(), offset = head.nearest(first_offset + token);
      const float own_beta = head.beta(offset), own_log_decay = fmaxf(head.log_decay(offset), kLeastLogDecay);
      const bool real = offset == first_offset + token;
      beta[token] = real ? own_beta : 0;
      float sum = real ? own_log_decay : 0;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane_id() >= distance) sum += earlier;
      }
      log_decay[token] = before + sum;
      before += __shfl_sync(kAllLanes, sum, kWarp - 1);
    }
  }

  // g[to] / g[from], or 0 if `from` comes later.
  __device__ float decay(int from, int to) const {
    return __expf(log_decay[to] - log_decay[min(from, to)]) * (from <= to);
  }
};

// Each warp convolves kWarpTokens tokens: for a dimension of the keys, that is one piece of their transpose.
__device__ void convolve(const Head& head, int first_offset, const Gates& gates,
                         SharedOperand<2 * kChunk, kDim>& keys_and_queries, Chunk& chunk) {
  static_assert(kWarpTokens == 8);
  const int first = warp_id() * kWarpTokens, lane = lane_id();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    float4 inputs[kHistory + kWarpTokens], x[kWarpTokens];
    head.load_inputs(part, first_offset + first - kHistory, inputs);
    head.convolve<kWarpTokens>(part, inputs, x);
    if (part == kValue) {
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i)
        reinterpret_cast<float4*>(chunk.values[first + i])[lane] = kValueScale * x[i];
      continue;
    }
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      x[i] = of_unit_length(x[i]);
      keys_and_queries.at<uint2>((part == kKey ? 0 : kChunk) + first + i, 4 * lane) = narrowed(x[i]);
    }
    if (part != kKey) continue;
    __syncthreads();  // for the gates, whose loads have hidden behind those above
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) x[i] = gates.decay(first + i, kChunk - 1) * x[i];
    const auto piece = [&](float float4::* dim) {
      return uint4{pack_halves(x[0].*dim, x[1].*dim), pack_halves(x[2].*dim, x[3].*dim),
                   pack_halves(x[4].*dim, x[5].*dim), pack_halves(x[6].*dim, x[7].*dim)};
    };
    chunk.decayed_keys.piece(4 * lane, warp_id()) = piece(&float4::x);
    chunk.decayed_keys.piece(4 * lane + 1, warp_id()) = piece(&float4::y);
    chunk.decayed_keys.piece(4 * lane + 2, warp_id()) = piece(&float4::z);
    chunk.decayed_keys.piece(4 * lane + 3, warp_id()) = piece(&float4::w);
  }
}

using Triangle = float4[kChunk][kChunk / 4 + 1];  // A, with zeros from the diagonal on

// (I + A)^-1 beta, by substitution in fp32. Four lanes share a row, and each has a piece in both of its halves.
__device__ void invert(const Triangle& a, const Gates& gates, Chunk& chunk) {
  constexpr int kSharers = kThreads / kChunk, kHalf = kSharers * 8;
  static_assert(2 * kHalf == kChunk);
  const int row = threadIdx.x / kSharers, own = threadIdx.x % kSharers * 8;
  float x[2][8];
#pragma unroll
  for (int i = 0; i < 16; ++i) x[i / 8][i % 8] = i / 8 * kHalf + own + i % 8 == row;
#pragma unroll
  for (int first = kChunk - 8; first >= 0; first -= 8) {
    if (first > warp_id() * kWarpTokens) continue;  // the warp's rows have zeros here
#pragma unroll
    for (int known = first + 7; known >= first; --known) {
      const float factor = __shfl_sync(kAllLanes, x[known / kHalf][known % 8], known % kHalf / 8, kSharers);
#pragma unroll
      for (int i = 0; i < (known > kHalf ? 16 : 8); i += 4) {
        const float4 terms = a[known][(i / 8 * kHalf + own + i % 8) / 4];
        float* values = &x[i / 8][i % 8];
        values[0] -= factor * terms.x;
        values[1] -= factor * terms.y;
        values[2] -= factor * terms.z;
        values[3] -= factor * terms.w;
      }
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float* beta = gates.beta + side * kHalf + own;
    const auto pair = [&](int at) { return pack_halves(x[side][at] * beta[at], x[side][at + 1] * beta[at + 1]); };
    chunk.mixers.piece(row, (side * kHalf + own) / 8) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// A block for each value head and chunk.
__global__ void __launch_bounds__(kThreads, 2) prepare(const Layer layer, const Round round) {
  __shared__ Gates gates;
  __shared__ union {
    SharedOperand<2 * kChunk, kDim> keys_and_queries;
    Triangle a;
  } shared;

  const Round::Place place = round.place(layer.sequences, blockIdx.y);
  const Head head(layer, place.sequence, blockIdx.x);
  if (place.offset >= head.sequence().token_count) return;
  Chunk& chunk = round.chunk(blockIdx.y, blockIdx.x);

  if (warp_id() == 0) gates.compute(head, place.offset);
  convolve(head, place.offset, gates, shared.keys_and_queries, chunk);
  __syncthreads();

  if (blockIdx.x % layer.shape.group() == 0) {
    for (int i = threadIdx.x; i < kDim / 8 * 2 * kChunk; i += kThreads) {
      const int piece = i / (8 * kChunk) * 4 + i % 4, row = i / 4 % (2 * kChunk);
      chunk.keys_and_queries.piece(row, piece) = shared.keys_and_queries.piece(row, piece);
    }
  }
  // Four warps multiply the keys by the keys, and four the queries.
  const int first_row = warp_id() / 2 * kTile, first_column = warp_id() % 2 * kTile;
  Tile products;
  products.add(Rows<kDim>(shared.keys_and_queries, first_row), shared.keys_and_queries, first_column);
  __syncthreads();  // before A takes their place

  products.for_each_pair([&](int row, int column, float left, float right) {
    const int to = (first_row + row) % kChunk, from = first_column + column;
    left *= gates.decay(from, to);
    right *= gates.decay(from + 1, to);
    if (first_row >= kChunk) {
      chunk.mixers.at<uint32_t>(kChunk + to, from) = pack_halves(left, right);
    } else {
      const float beta = gates.beta[to];
      reinterpret_cast<float2*>(shared.a[to])[from / 2] = {from < to ? beta * left : 0,
                                                           from + 1 < to ? beta * right : 0};
    }
  });
  __syncthreads();

  if (threadIdx.x < kChunk) chunk.decays[threadIdx.x] = expf(gates.log_decay[threadIdx.x]);
  invert(shared.a, gates, chunk);
}

// A round of chunks outgrows the L2 cache, and `scan` has too few warps to hide a wait for memory.
__device__ void prefetch(const Chunk& chunk, const Chunk& of_key_head, int first_column) {
  constexpr int kLine = 128;
  const auto line = [](const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); };
  const auto whole = [&](const auto& operand) {
#pragma unroll
    for (int first = 0; first < sizeof operand; first += kScanThreads * kLine) {
      line(reinterpret_cast<const char*>(&operand) + first + threadIdx.x * kLine);
    }
  };
  whole(of_key_head.keys_and_queries);
  whole(chunk.mixers);
  whole(chunk.decayed_keys);
  line(threadIdx.x < kChunk ? &chunk.values[threadIdx.x][first_column] : &chunk.decays[threadIdx.x % kChunk]);
}

// The state's columns are independent, so there is a block for each kTile of them, value head and chunk. That of a
// sequence's first chunk in the round takes the others too. Each warp holds kTile rows of the state; two of them also
// solve for the deltas, while the other two read out.
__global__ void __launch_bounds__(kScanThreads) scan(const Layer layer, const Round round) {
  __shared__ SharedOperand<kTile, kDim> state_columns;
  __shared__ SharedOperand<kTile, kChunk> residuals, deltas;

  const Round::Place place = round.place(layer.sequences, blockIdx.z);
  const Head head(layer, place.sequence, blockIdx.y);
  const int tokens = head.sequence().token_count - place.offset;
  if (tokens <= 0 || (place.offset > 0 && blockIdx.z > 0)) return;
  const int begin = blockIdx.z, end = min(round.count, begin + ceil_div(tokens, kChunk));
  const int first_row = warp_id() * kTile, first_token = first_row % kChunk, first_column = blockIdx.x * kTile;
  const int first_of_group = blockIdx.y - blockIdx.y % layer.shape.group();
  const bool solves = first_row < kChunk;

  Tile state;
  // A pair outside a narrow head gets the nearest place inside, so that no load waits behind a branch.
  const auto for_each_stored_pair = [&](auto visit) {
    const int rows = layer.shape.key_dim - first_row, columns = layer.shape.value_dim - first_column;
    state.for_each_pair([&](int row, int column, float& left, float& right) {
      float* stored = head.state_row(first_row + min(row, rows - 1)) + first_column + min(column, columns - 2);
      visit(*reinterpret_cast<float2*>(stored), row < rows && column < columns, left, right);
    });
  };
  if (head.sequence().start + place.offset > 0) {
    for_each_stored_pair([](float2 stored, bool inside, float& left, float& right) {
      left = inside ? stored.x * kValueScale : 0;
      right = inside ? stored.y * kValueScale : 0;
    });
  }

  for (int index = begin; index < end; ++index) {
    Chunk& chunk = round.chunk(index, blockIdx.y);
    const auto values = [&](int row, int column) -> float2& {
      return *reinterpret_cast<float2*>(&chunk.values[first_token + row][first_column + column]);
    };
    const Rows<kDim> keys_or_queries(round.chunk(index, first_of_group).keys_and_queries, first_row);
    if (index + 1 < end)
      prefetch(round.chunk(index + 1, blockIdx.y), round.chunk(index + 1, first_of_group), first_column);
    state.share(state_columns, first_row);
    __syncthreads();

    Tile tile;  // V - g K S, or g Q S
    tile.add(keys_or_queries, state_columns);
    const Rows<kChunk> mixer(chunk.mixers, first_row);
    tile.for_each_pair([&](int row, int column, float& left, float& right) {
      const float decay = chunk.decays[first_token + row], factor = solves ? -decay : decay;
      const float2 value = solves ? values(row, column) : float2{};
      left = value.x + factor * left;
      right = value.y + factor * right;
    });
    if (solves) tile.share(residuals, first_token);
    const Rows<kChunk> decayed_keys(chunk.decayed_keys, first_row);
    const float decay = chunk.decays[kChunk - 1];
    __syncthreads();

    if (solves) {
      tile = {};
      tile.add(mixer, residuals);
      tile.share(deltas, first_token);
    }
    __syncthreads();

    if (!solves) {
      tile.add(mixer, deltas);
      tile.for_each_pair([&](int row, int column, float left, float right) { values(row, column) = {left, right}; });
    }
    state.for_each_pair([&](int, int, float& left, float& right) { left *= decay, right *= decay; });
    state.add(decayed_keys, deltas);
  }

  for_each_stored_pair([](float2& stored, bool inside, float left, float right) {
    if (inside) stored = {left / kValueScale, right / kValueScale};
  });
}

// A block for each value head and chunk. That of a sequence's last also saves the convolution's inputs: by now, the
// first has read the old ones.
__global__ void __launch_bounds__(kThreads, 4) finish(const Layer layer, const Round round) {
  const Round::Place place = round.place(layer.sequences, blockIdx.y);
  const Head head(layer, place.sequence, blockIdx.x);
  const int count = head.sequence().token_count, tokens = count - place.offset;
  if (tokens <= 0) return;
  const Chunk& chunk = round.chunk(blockIdx.y, blockIdx.x);

  constexpr int kAtOnce = 4;  // so that their loads overlap
#pragma unroll 1
  for (int first = warp_id() * kAtOnce; first < min(tokens, kChunk); first += kWarps * kAtOnce) {
    float4 reads[kAtOnce], gains[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      reads[i] = head.has(kValue) ? reinterpret_cast<const float4*>(chunk.values[first + i])[lane_id()] : float4{};
      gains[i] = head.gain(head.nearest(place.offset + first + i));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i < tokens) head.write_normalized(place.offset + first + i, 1 / kValueScale * reads[i], gains[i]);
    }
  }
  if (tokens > kChunk || warp_id() >= kParts) return;
  for (int offset = max(count - kHistory, 0); offset < count; ++offset) head.save_input(warp_id(), offset);
}

}  // namespace

void launch_prefill(const DeltaNet& op, const Launcher& launcher) {
  const Layer layer(op);
  const int heads = op.shape.value_heads, decoding = op.batch.decoding, sequences = op.batch.sequences.rows;
  const int chunks = CudaDeltaNetLayout::chunks(op.inputs.rows - decoding, sequences - decoding);
  for (int first = 0; first < chunks; first += CudaDeltaNetLayout::kRoundChunks) {
    const int count = std::min(chunks - first, CudaDeltaNetLayout::kRoundChunks);
    const Round round{reinterpret_cast<Chunk*>(launcher.scratch), first, count, decoding, sequences};
    launcher("DeltaNet's prepare", prepare, dim3(heads, count), kThreads, 0, layer, round);
    launcher("DeltaNet's scan", scan, dim3(ceil_div(op.shape.value_dim, kTile), heads, count), kScanThreads, 0, layer,
             round);
    launcher("DeltaNet's finish", finish, dim3(heads, count), kThreads, 0, layer, round);
  }
}

void load_prefill_kernels() {
  load_kernel(prepare);
  load_kernel(scan);
  load_kernel(finish);
}

}  // namespace turbo::cuda::delta_net
