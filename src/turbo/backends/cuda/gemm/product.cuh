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

// Turns the sums of one token and four rows, from a multiple of four, into the op's output.
__device__ inline void store_sums(const Product& p, int token, int row, float4 sums) {
  const float4 first = __ldg(reinterpret_cast<const float4*>(p.matrix.row_terms + row));
  const float4 second = __ldg(reinterpret_cast<const float4*>(p.matrix.row_terms + row + 2));
  float y[4] = {sums.x * first.x * p.input_scale + first.y, sums.y * first.z * p.input_scale + first.w,
                sums.z * second.x * p.input_scale + second.y, sums.w * second.z * p.input_scale + second.w};
  const auto gated = [&](float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * (up * p.output_scale); };
  const int count = min(4, p.matrix.rows - row);
  const bool whole = p.out_is_aligned && count == 4;

  if (p.epilogue == Epilogue::swiglu) {
    half* out = static_cast<half*>(p.out) + token * p.out_stride + row / 2;
    const half2 pair = __floats2half2_rn(gated(y[0], y[1]), gated(y[2], y[3]));
    if (whole) {
      *reinterpret_cast<half2*>(out) = pair;
    } else {
      out[0] = pair.x;
      if (count == 4) out[1] = pair.y;
    }
  } else if (p.out_is_half) {
    half* out = static_cast<half*>(p.out) + token * p.out_stride + row;
    if (whole && p.epilogue == Epilogue::store) {
      *reinterpret_cast<uint2*>(out) = {pack_halves(y[0], y[1]), pack_halves(y[2], y[3])};
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) out[i] = __float2half(p.epilogue == Epilogue::store ? y[i] : gated(__half2float(out[i]), y[i]));
    }
  } else {
    float* out = static_cast<float*>(p.out) + token * p.out_stride + row;
    if (whole) {
      float4& four = *reinterpret_cast<float4*>(out);
      four = float4{y[0], y[1], y[2], y[3]} + (p.epilogue == Epilogue::add ? four : float4{});
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) out[i] = y[i] + (p.epilogue == Epilogue::add ? out[i] : 0);
    }
  }
}

// The part of a product that one block computes. The grid is [token blocks, row blocks, splits of the columns];
// tokens vary fastest, so that blocks which read the same weights run together.
template <int Rows, int Tokens>
struct BlockTile {
  static constexpr int kPitch = Rows + 4;  // of sums in shared memory: a fragment's stores then meet no bank twice

  __device__ static int first_token() { return blockIdx.x * Tokens; }
  __device__ static int first_row() { return blockIdx.y * Rows; }
  // The first of `count` strips that falls to a split.
  __device__ static int first_strip(int count, int split) { return count * split / static_cast<int>(gridDim.z); }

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
    for_each_four(p, from, tokens, [&](int token, int row) {
      const float* at = tables + (token - first_token() - from) * kPitch + row - first_row();
      float4 sums{};
#pragma unroll 4
      for (int i = 0; i < count; ++i) sums = sums + *reinterpret_cast<const float4*>(at + i * tokens * kPitch);
      if (gridDim.z == 1) {
        store_sums(p, token, row, sums);
      } else {
        *partial(p, blockIdx.z, token, row) = sums;
      }
    });
  }

  // The last of a tile's splits adds them all, in a fixed order, so the result does not depend on which one that is.
  __device__ static void merge_splits(const Product& p) {
    if (gridDim.z == 1 || !arrives_last(p.counters + blockIdx.y * gridDim.x + blockIdx.x, gridDim.z)) return;
    for_each_four(p, 0, Tokens, [&](int token, int row) {
      float4 sums{};
      for (int first = 0; first < gridDim.z; first += 4) {
        float4 parts[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (first + i < gridDim.z) parts[i] = __ldcg(partial(p, first + i, token, row));
        }
        sums = sums + parts[0] + parts[1] + parts[2] + parts[3];
      }
      store_sums(p, token, row, sums);
    });
  }

 private:
  __device__ static float4* partial(const Product& p, int split, int token, int row) {
    return reinterpret_cast<float4*>(p.partials + (int64_t{split} * p.tokens + token) * p.matrix.padded_rows + row);
  }

  template <class Visit>
  __device__ static void for_each_four(const Product& p, int from, int tokens, Visit visit) {
    const int count = min(tokens, p.tokens - first_token() - from) * (Rows / 4);
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const int row = first_row() + i % (Rows / 4) * 4;
      if (row < p.matrix.rows) visit(first_token() + from + i / (Rows / 4), row);
    }
  }
};

}  // namespace turbo::cuda
