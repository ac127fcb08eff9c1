// The light ops, which treat each token by itself.
#include <algorithm>
#include <cmath>

#include "turbo/backends/cpu/launch.h"
#include "turbo/core/math.h"
#include "turbo/ops/kv_quantize.h"

namespace turbo::cpu {
namespace {

// One token's RoPE, which all of its heads share.
class Rotation {
 public:
  Rotation(const Kernels& kernels, const RopeAndCache& op, int64_t token) : kernels_(kernels), op_(op) {
    for (int64_t i = 0; i < op.frequencies.columns; ++i) {
      int32_t position = op.batch.positions.as<int32_t>()[token];
      if (op.batch.rope_shifts) position += op.batch.rope_shifts.row<int32_t>(token)[op.sections.axis(i)];
      const float angle = static_cast<float>(position) * op.frequencies.as<float>()[i];
      cos_[i] = std::cos(angle) * op.rope_scale;
      sin_[i] = std::sin(angle) * op.rope_scale;
    }
  }

  // From [head_dim] to [stored_dim].
  void apply(const float* head, const Tensor& norm, float* out) const {
    const int dim = op_.cache.head_dim;
    if (norm) {
      kernels_.normalize(head, norm.as<float>(), dim, op_.epsilon, out);
    } else {
      std::copy_n(head, dim, out);
    }
    std::fill(out + dim, out + op_.cache.stored_dim, 0.f);
    kernels_.turn(cos_, sin_, op_.frequencies.columns, out);
  }

 private:
  const Kernels& kernels_;
  const RopeAndCache& op_;
  float cos_[kMaxHeadDim / 2];
  float sin_[kMaxHeadDim / 2];
};

// Writes one token of a tile of 8 or 4 bits, where `place(group, byte)` says. Returns the end of the tile.
template <class Place>
uint16_t* write_quantized(const KvCache& cache, uint16_t* tile, int offset, const float* head, Place place) {
  const QuantizedHead quantized = quantize_head(head, cache.head_dim, cache.bits);
  const int groups = cache.stored_dim / kKvGroup;
  uint16_t* scales = tile + kPageTokens * cache.stored_dim * cache.bits / 16;
  for (int group = 0; group < groups; ++group) {
    const uint8_t* codes = quantized.codes + group * kKvGroup;
    for (int i = 0; i < kKvGroup * cache.bits / 8; ++i) {
      reinterpret_cast<uint8_t*>(tile)[place(group, i)] =
          cache.bits == 8 ? codes[i] : codes[i] | codes[i + kPanelRows] << 4;
    }
    scales[group * kPageTokens + offset] = quantized.scales[group];
  }
  return scales + groups * kPageTokens;
}

// AttentionBlock gives the order within the tiles. `key` is [stored_dim], and `value` [head_dim].
void write_to_cache(const Kernels& kernels, const KvCache& cache, int32_t cache_row, int head, const float* key,
                    const float* value) {
  const int dim = cache.stored_dim, offset = cache_row % kPageTokens;
  uint16_t* keys = cache.pages.row<uint16_t>(cache_row / kPageTokens) + kv_page_elements(head, dim, cache.bits);
  if (cache.bits == 16) return kernels.cache_f16(key, value, cache.head_dim, offset, keys);
  const int groups = dim / kKvGroup, bytes = kKvGroup * cache.bits / 8;
  uint16_t* values = write_quantized(cache, keys, offset, key, [&](int group, int byte) {
    return ((offset / kPanelRows * groups + group) * bytes + byte) * kPanelRows + offset % kPanelRows;
  });
  write_quantized(cache, values, offset, value,
                  [&](int group, int byte) { return (group * kPageTokens + offset) * bytes + byte; });
}

}  // namespace

void launch(const Resources& cpu, const RmsNorm& op) {
  for_each_token(cpu.pool, op.out.rows, [&](int64_t token) {
    const float* x = op.x.row<float>(op.rows ? op.rows.as<int32_t>()[token] : token);
    cpu.kernels.normalize(x, op.weight.as<float>(), op.x.columns, op.epsilon, op.out.row<float>(token));
  });
}

void launch(const Resources& cpu, const GatherColumns& op) {
  const int32_t* columns = op.columns.as<int32_t>();
  for_each_token(cpu.pool, op.out.rows, [&](int64_t token) {
    const float* x = op.x.row<float>(token);
    float* out = op.out.row<float>(token);
    for (int64_t i = 0; i < op.out.columns; ++i) out[i] = columns[i] < 0 ? 0 : x[columns[i]];
  });
}

void launch(const Resources& cpu, const Scale& op) {
  for_each_token(cpu.pool, op.x.rows, [&](int64_t token) {
    const float* x = op.x.row<float>(token);
    float* out = op.out.row<float>(token);
    const float factor = op.factor;
    if (op.add) {
      for (int64_t i = 0; i < op.x.columns; ++i) out[i] += factor * x[i];
    } else {
      for (int64_t i = 0; i < op.x.columns; ++i) out[i] = factor * x[i];
    }
  });
}

void launch(const Resources& cpu, const RopeAndCache& op) {
  const KvCache& cache = op.cache;
  for_each_token(cpu.pool, op.qkv.rows, [&](int64_t token) {
    float* queries = op.queries.row<float>(token);
    const int32_t cache_row = op.batch.cache_rows.as<int32_t>()[token];
    if (cache_row == kPadding) {
      std::fill_n(queries, op.queries.columns, 0.f);
      return;
    }
    const Rotation rotation(cpu.kernels, op, token);
    const float* q = op.qkv.row<float>(token);
    const float* k = q + op.heads * cache.head_dim;
    const float* v = k + cache.kv_heads * cache.head_dim;
    for (int head = 0; head < op.heads; ++head) {
      rotation.apply(q + head * cache.head_dim, op.q_norm, queries + head * cache.stored_dim);
      if (cache.bits != 16) rotate_head(queries + head * cache.stored_dim, cache.head_dim);
    }
    for (int head = 0; head < cache.kv_heads; ++head) {
      float key[kMaxHeadDim];
      rotation.apply(k + head * cache.head_dim, op.k_norm, key);
      write_to_cache(cpu.kernels, cache, cache_row, head, key, v + head * cache.head_dim);
    }
  });
}

}  // namespace turbo::cpu
