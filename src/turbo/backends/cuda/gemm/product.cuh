// A Linear op as its kernels see it, and the epilogue that they all end in.
#pragma once

#include "turbo/backends/cuda/gemm/formats.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

struct Product {
  Product(const Linear& op, const Launcher& launcher)
      : matrix(*op.matrix),
        x(op.x.as<half>()),
        tokens(static_cast<int>(op.x.rows)),
        out(op.out.data),
        out_stride(op.out.stride),
        out_is_half(op.out.dtype == DType::f16),
        out_is_aligned(op.out.stride % 4 == 0 && reinterpret_cast<uintptr_t>(op.out.data) % 16 == 0),
        epilogue(op.epilogue),
        input_scale(op.input_scale),
        output_scale(op.output_scale),
        partials(reinterpret_cast<float*>(launcher.scratch)),
        counters(launcher.counters) {}

  // Which part of it a block computes. The grid is [token blocks, row blocks, splits of the columns]; tokens vary
  // fastest, so that blocks which read the same weights run together.
  __device__ static unsigned token_block() { return blockIdx.x; }
  __device__ static unsigned row_block() { return blockIdx.y; }
  __device__ static unsigned split() { return blockIdx.z; }
  __device__ static unsigned splits() { return gridDim.z; }

  // Past the last token or column, the last one again: the first's results are dropped, the second's weights are zero.
  __device__ const half* x_row(int token) const { return x + int64_t{min(token, tokens - 1)} * matrix.columns; }
  __device__ const uint4* x_chunk(const half* row, int column) const {
    return reinterpret_cast<const uint4*>(row + min(column, matrix.columns - 8));
  }

  PackedMatrix matrix;
  const half* x;
  int tokens;
  void* out;
  int64_t out_stride;
  bool out_is_half, out_is_aligned;
  Epilogue epilogue;
  float input_scale, output_scale;
  float* partials;  // [gridDim.z, tokens, padded_rows], if the columns are split among blocks
  int* counters;
};

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Four rows of the output, from a multiple of four: the share of one thread, for any number of tokens.
class FourRows {
 public:
  __device__ FourRows(const Product& product, int row)
      : p_(product),
        row_(row),
        count_(min(4, product.matrix.rows - row)),
        whole_(product.out_is_aligned && count_ == 4),
        first_(__ldg(reinterpret_cast<const float4*>(product.matrix.row_terms + row))),
        second_(__ldg(reinterpret_cast<const float4*>(product.matrix.row_terms + row + 2))) {}

  // Stores the tokens `token`, `token + step`, ... before `end`. They go `Batch` at a time, so that their loads
  // overlap: fetch(tokens, sums) adds their sums to an array of zeros.
  template <int Batch, class Fetch>
  __device__ void store(int token, int step, int end, Fetch fetch) const {
#pragma unroll 1
    for (; token < end; token += Batch * step) {
      int tokens[Batch];
      float4 before[Batch], sums[Batch] = {};
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        tokens[i] = token + i * step < end ? token + i * step : token;
        before[i] = whole_ && p_.epilogue == Epilogue::add ? *at<float4, float>(tokens[i], row_) : float4{};
      }
      fetch(tokens, sums);
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (token + i * step < end) store_one(tokens[i], sums[i], before[i]);
      }
    }
  }

 private:
  template <class Vector, class Element = Vector>
  __device__ Vector* at(int token, int column) const {
    return reinterpret_cast<Vector*>(static_cast<Element*>(p_.out) + token * p_.out_stride + column);
  }

  __device__ float gated(float gate, float up) const {
    return __fdividef(gate, 1 + __expf(-gate)) * (up * p_.output_scale);
  }

  __device__ void store_one(int token, float4 sums, float4 before) const {
    const float scale = p_.input_scale;
    const float4 y{sums.x * first_.x * scale + first_.y, sums.y * first_.z * scale + first_.w,
                   sums.z * second_.x * scale + second_.y, sums.w * second_.z * scale + second_.w};
    if (!whole_ || p_.epilogue == Epilogue::swiglu_onto) {
      store_singly(token, y);
    } else if (p_.epilogue == Epilogue::swiglu) {
      *at<uint32_t, half>(token, row_ / 2) = pack_halves(gated(y.x, y.y), gated(y.z, y.w));
    } else if (p_.out_is_half) {
      *at<uint2, half>(token, row_) = {pack_halves(y.x, y.y), pack_halves(y.z, y.w)};
    } else {
      *at<float4, float>(token, row_) = y + before;
    }
  }

  __device__ void store_singly(int token, float4 y) const {
#pragma unroll 1
    for (int row = row_; row < row_ + count_; ++row, y = {y.y, y.z, y.w, 0}) {
      if (p_.epilogue == Epilogue::swiglu) {
        if (row % 2 == 0) *at<half>(token, row / 2) = __float2half(gated(y.x, y.y));
      } else if (p_.out_is_half) {
        half& out = *at<half>(token, row);
        out = __float2half(p_.epilogue == Epilogue::store ? y.x : gated(__half2float(out), y.x));
      } else {
        float& out = *at<float>(token, row);
        out = p_.epilogue == Epilogue::store ? y.x : out + y.x;
      }
    }
  }

  const Product& p_;
  int row_, count_;
  bool whole_;
  float4 first_, second_;  // (scale, bias) of two rows each
};

// The part of a product that one block computes. P is Product, or a kind of it that places its blocks and finds its
// inputs in another way.
template <int Rows, int Tokens, class P>
struct BlockTile {
  static constexpr int kPitch = Rows + 4;  // of sums in shared memory: a fragment's stores then meet no bank twice

  __device__ static int first_token() { return P::token_block() * Tokens; }
  __device__ static int first_row() { return P::row_block() * Rows; }
  // The first of `count` strips that falls to a split.
  __device__ static int first_strip(int count, int split) { return count * split / static_cast<int>(P::splits()); }

  // The epilogue would otherwise wait for DRAM with nothing else in flight.
  __device__ static void prefetch_row_terms(const Product& p) {
    const int row = first_row() + threadIdx.x * 4;
    if (threadIdx.x < Rows / 4 && row < p.matrix.rows) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(p.matrix.row_terms + row));
    }
  }

  // Puts a fragment at (token, row) of a [tokens][kPitch] table.
  __device__ static void stage(float* table, int token, int row, const MmaTile::Sums& sums, int lane) {
#pragma unroll
    for (int i = 0; i < MmaTile::kSums; ++i) {
      table[(token + MmaTile::sum_column(lane, i)) * kPitch + row + MmaTile::sum_row(lane, i)] = sums[i];
    }
  }

  // Adds up `count` staged tables of `tokens` tokens, from the block's token `from`, and sends the result on.
  __device__ static void drain(const Product& p, const float* tables, int count, int from, int tokens) {
    if (own_row() >= p.matrix.rows) return;
    const int first = first_token() + from, end = min(first + tokens, p.tokens);
    const auto total = [&](int token) {
      const float* at = tables + (token - first) * kPitch + own_row() - first_row();
      float4 sums{};
#pragma unroll 4
      for (int i = 0; i < count; ++i) sums = sums + *reinterpret_cast<const float4*>(at + i * tokens * kPitch);
      return sums;
    };
    if (P::splits() > 1) {
      for (int token = first + own_token(); token < end; token += token_step()) {
        *partial(p, P::split(), token) = total(token);
      }
      return;
    }
    FourRows(p, own_row()).store<kBatch>(first + own_token(), token_step(), end, [&](auto& batch, auto& sums) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[i] = total(batch[i]);
    });
  }

  // The last of a tile's splits adds them all, in a fixed order, so the result does not depend on which one that is.
  __device__ static void merge_splits(const Product& p) {
    const int splits = P::splits(), end = min(first_token() + Tokens, p.tokens);
    if (splits == 1 || !arrives_last(p.counters + blockIdx.y * gridDim.x + blockIdx.x, splits)) return;
    if (own_row() >= p.matrix.rows) return;
    FourRows(p, own_row()).store<kBatch>(first_token() + own_token(), token_step(), end, [&](auto& batch, auto& sums) {
      constexpr int kAtOnce = kBatch == 1 ? 6 : 3;
#pragma unroll 1
      for (int first = 0; first < splits; first += kAtOnce) {
        float4 parts[kBatch * kAtOnce];
#pragma unroll
        for (int i = 0; i < kBatch * kAtOnce; ++i) {
          const int split = first + i / kBatch;
          parts[i] = split < splits ? __ldcg(partial(p, split, batch[i % kBatch])) : float4{};
        }
#pragma unroll
        for (int i = 0; i < kBatch * kAtOnce; ++i) sums[i % kBatch] = sums[i % kBatch] + parts[i];
      }
    });
  }

 private:
  static constexpr int kBatch = Rows * Tokens >= 4096 ? 4 : 1;

  // In the epilogue a thread keeps to four rows, and steps through the tokens.
  __device__ static int own_row() { return first_row() + threadIdx.x % (Rows / 4) * 4; }
  __device__ static int own_token() { return threadIdx.x / (Rows / 4); }
  __device__ static int token_step() { return blockDim.x / (Rows / 4); }

  __device__ static float4* partial(const Product& p, int split, int token) {
    return reinterpret_cast<float4*>(p.partials + (int64_t{split} * p.tokens + token) * p.matrix.padded_rows +
                                     own_row());
  }
};

}  // namespace turbo::cuda
