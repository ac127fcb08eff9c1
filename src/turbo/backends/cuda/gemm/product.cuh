// A Linear op as its kernels see it, and the epilogue that they all end in.
#pragma once

#include "turbo/backends/cuda/gemm/formats.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

// Either GELU, as y * sigmoid(y * P(y^2)), so that they share their code. The coefficients start with the highest.
struct Gelu {
  // A fit that is within 1e-7 of y * Phi(y) everywhere, and takes a third of erff's instructions.
  static constexpr Gelu exact() {
    return {{3.61124706e-9f, -2.66893457e-7f, 7.93822931e-6f, -1.10480393e-4f, -6.62597324e-5f, 7.26685667e-2f,
             1.59576843f}};
  }
  static constexpr Gelu by_tanh() { return {{0, 0, 0, 0, 0, 1.59576912f * 0.044715f, 1.59576912f}}; }

  __device__ float operator()(float y) const {
    float sum = coefficients[0];
#pragma unroll
    for (int i = 1; i < kTerms; ++i) sum = sum * (y * y) + coefficients[i];
    return __fdividef(y, 1 + __expf(-y * sum));
  }

  static constexpr int kTerms = 7;
  float coefficients[kTerms];
};

// For what an earlier kernel wrote: see await_inputs.
template <class T>
__device__ T load_input(const T* address) {
  return kArch == 90 ? *address : __ldg(address);
}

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
        gelu(op.epilogue == Epilogue::gelu ? Gelu::exact() : Gelu::by_tanh()),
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
  Gelu gelu;
  float input_scale, output_scale;
  float* partials;  // [gridDim.z, tokens, padded_rows], if the columns are split among blocks
  int* counters;
};

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// After Volta, a lane's sums for its four rows, and the first or second of its two tokens.
__device__ inline float4 four_sums(const MmaTile::Sums& sums, int which) {
  return {sums[which], sums[2 + which], sums[4 + which], sums[6 + which]};
}

// Four rows of the output, from a multiple of four: the share of one thread, for any number of tokens.
class FourRows {
 public:
  // In a stack of experts, the rows count from `first_row`.
  __device__ FourRows(const Product& product, int row, int first_row = 0)
      : p_(product),
        row_(row),
        count_(min(4, product.matrix.rows - row)),
        whole_(product.out_is_aligned && count_ == 4),
        first_(count_ > 0 ? two_terms(first_row + row) : float4{}),
        second_(count_ > 0 ? two_terms(first_row + row + 2) : float4{}) {}

  // Stores those of the `Batch` tokens `token`, `token + step`, ... that come before `end`. fetch(tokens, sums) adds
  // their sums to an array of zeros; in place of the others, it is given the first again.
  template <int Batch, class Fetch>
  __device__ void store_batch(int token, int step, int end, Fetch fetch) const {
    int tokens[Batch];
    float4 before[Batch], y[Batch] = {};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      tokens[i] = token + i * step < end ? token + i * step : token;
      before[i] = !kAddsInL2 && whole_ && p_.epilogue == Epilogue::add ? *at<float4, float>(tokens[i], row_) : float4{};
    }
    fetch(tokens, y);
    finish(y);

    const auto each = [&](auto write) {
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (token + i * step < end) write(token + i * step, y[i], before[i]);
      }
    };
    if (!whole_ || p_.epilogue == Epilogue::swiglu_onto) {
#pragma unroll 1
      for (int to = token; to < min(end, token + Batch * step); to += step) {
        store_singly(to, y[0]);
#pragma unroll
        for (int i = 1; i < Batch; ++i) y[i - 1] = y[i];
      }
    } else if (p_.epilogue == Epilogue::swiglu) {
      each([&](int to, float4 v, float4) {
        *at<uint32_t, half>(to, row_ / 2) = pack_halves(gated(v.x, v.y), gated(v.z, v.w));
      });
    } else if (p_.out_is_half) {
      each([&](int to, float4 v, float4) {
        *at<uint2, half>(to, row_) = {pack_halves(v.x, v.y), pack_halves(v.z, v.w)};
      });
#if TURBO_CUDA_ARCH == 90
    } else if (p_.epilogue == Epilogue::add) {
      each([&](int to, float4 v, float4) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at<float>(to, row_)), "f"(v.x), "f"(v.y),
                     "f"(v.z), "f"(v.w));
      });
#endif
    } else {
      each([&](int to, float4 v, float4 old) { *at<float4, float>(to, row_) = kAddsInL2 ? v : v + old; });
    }
  }

  // Likewise for all tokens up to `end`, in batches, so that their loads overlap.
  template <int Batch, class Fetch>
  __device__ void store(int token, int step, int end, Fetch fetch) const {
#pragma unroll 1
    for (; token < end; token += Batch * step) store_batch<Batch>(token, step, end, fetch);
  }

 private:
  // Then no thread waits for the residual. Each of its numbers still gets one term, so the order is fixed.
  static constexpr bool kAddsInL2 = kArch == 90;

  template <class Vector, class Element = Vector>
  __device__ Vector* at(int token, int column) const {
    return reinterpret_cast<Vector*>(static_cast<Element*>(p_.out) + token * p_.out_stride + column);
  }

  __device__ float4 two_terms(int row) const {
    return __ldg(reinterpret_cast<const float4*>(p_.matrix.row_terms + row));
  }

  __device__ float gated(float gate, float up) const {
    return __fdividef(gate, 1 + __expf(-gate)) * (up * p_.output_scale);
  }

  // From sums to y, and on to its GELU if that is asked for.
  template <int Batch>
  __device__ void finish(float4 (&y)[Batch]) const {
    const float scale = p_.input_scale;
#pragma unroll
    for (float4& v : y) {
      v = {v.x * (first_.x * scale) + first_.y, v.y * (first_.z * scale) + first_.w,
           v.z * (second_.x * scale) + second_.y, v.w * (second_.z * scale) + second_.w};
    }
    if (p_.epilogue != Epilogue::gelu && p_.epilogue != Epilogue::gelu_tanh) return;
    const auto gelu = [&](float value) { return p_.gelu(value) * p_.output_scale; };
#pragma unroll
    for (float4& v : y) v = {gelu(v.x), gelu(v.y), gelu(v.z), gelu(v.w)};
  }

  __device__ void store_singly(int token, float4 y) const {
#pragma unroll 1
    for (int row = row_; row < row_ + count_; ++row, y = {y.y, y.z, y.w, 0}) {
      if (p_.epilogue == Epilogue::swiglu) {
        if (row % 2 == 0) *at<half>(token, row / 2) = __float2half(gated(y.x, y.y));
      } else if (p_.out_is_half) {
        half& out = *at<half>(token, row);
        out = __float2half(p_.epilogue == Epilogue::swiglu_onto ? gated(__half2float(out), y.x) : y.x);
      } else {
        float& out = *at<float>(token, row);
        out = p_.epilogue == Epilogue::add ? out + y.x : y.x;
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
    const auto at = [&](int i) { return table + (token + MmaTile::sum_column(lane, i)) * kPitch + row; };
    if constexpr (kArch == 70) {
#pragma unroll
      for (int i = 0; i < MmaTile::kSums; ++i) at(i)[MmaTile::sum_row(lane, i)] = sums[i];
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) *reinterpret_cast<float4*>(at(i) + weight_row(lane, 0)) = four_sums(sums, i);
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
