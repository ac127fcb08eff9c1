#include <algorithm>
#include <cmath>
#include <vector>

#include "turbo/ops/kv_quantize.h"
#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {
namespace {

enum Tile { kKeys, kValues };

// A tile holds its tokens in order. Each is [head_dim] fp16, or else its scales and then its packed codes.
uint16_t* cached(const KvCache& cache, int64_t cache_row, int kv_head, Tile tile) {
  const int64_t token = (kv_head * 2 + tile) * kPageTokens + cache_row % kPageTokens;
  const int64_t token_elements = kv_page_elements(1, cache.stored_dim, cache.bits) / (2 * kPageTokens);
  return cache.pages.row<uint16_t>(cache_row / kPageTokens) + token * token_elements;
}

void write_head(const KvCache& cache, const float* head, uint16_t* stored) {
  if (cache.bits == 16) return narrow(head, stored, DType::f16, cache.head_dim);
  const QuantizedHead quantized = quantize_head(head, cache.head_dim, cache.bits);
  uint16_t* codes = std::copy_n(quantized.scales, cache.stored_dim / kKvGroup, stored);
  std::fill_n(codes, cache.stored_dim * cache.bits / 16, 0);
  for (int i = 0; i < cache.head_dim; ++i) codes[i * cache.bits / 16] |= quantized.codes[i] << (i * cache.bits % 16);
}

void read_head(const KvCache& cache, const uint16_t* stored, float* head) {
  if (cache.bits == 16) return widen(stored, DType::f16, head, cache.head_dim);
  QuantizedHead quantized;
  const uint16_t* codes = stored + cache.stored_dim / kKvGroup;
  std::copy(stored, codes, quantized.scales);
  for (int i = 0; i < cache.head_dim; ++i) {
    quantized.codes[i] = codes[i * cache.bits / 16] >> (i * cache.bits % 16) & ((1 << cache.bits) - 1);
  }
  dequantize_head(quantized, cache.head_dim, cache.bits, head);
}

// One head of q or k, normalised and turned.
std::vector<float> rope(const RopeAndCache& op, const float* head, const Tensor& norm, int64_t token) {
  std::vector<double> x(head, head + op.cache.head_dim);
  if (norm) {
    double squares = 0;
    for (const double value : x) squares += value * value;
    const double rms = std::sqrt(squares / op.cache.head_dim + op.epsilon);
    for (int i = 0; i < op.cache.head_dim; ++i) x[i] = norm.as<float>()[i] * (x[i] / rms);
  }
  const int64_t pairs = op.frequencies.columns;
  for (int64_t i = 0; i < pairs; ++i) {
    int32_t position = op.batch.positions.as<int32_t>()[token];
    if (op.batch.rope_shifts) position += op.batch.rope_shifts.row<int32_t>(token)[op.sections.axis(i)];
    const double angle = static_cast<float>(position) * op.frequencies.as<float>()[i];
    const double first = x[i], second = x[i + pairs];
    x[i] = op.rope_scale * (first * std::cos(angle) - second * std::sin(angle));
    x[i + pairs] = op.rope_scale * (second * std::cos(angle) + first * std::sin(angle));
  }
  return {x.begin(), x.end()};
}

// [length, head_dim]: a sequence's keys or values from position `first` on.
std::vector<float> read_cache(const Attention& op, const BatchSequence& sequence, int first, int kv_head, Tile tile) {
  const int64_t head_dim = op.cache.head_dim, length = sequence.start + sequence.token_count - first;
  const int32_t* pages = op.batch.pages.row<int32_t>(sequence.first_page);
  std::vector<float> rows(length * head_dim);
  for (int64_t i = 0; i < length; ++i) {
    const int64_t position = first + i;
    const int64_t cache_row = int64_t{pages[position / kPageTokens]} * kPageTokens + position % kPageTokens;
    read_head(op.cache, cached(op.cache, cache_row, kv_head, tile), &rows[i * head_dim]);
  }
  return rows;
}

// out = softmax(scale * keys . query) . values, over `count` keys.
void attend(const Attention& op, const float* query, const float* keys, const float* values, int count, float* out) {
  const int64_t head_dim = op.cache.head_dim;
  std::vector<double> scores(count);
  for (int key = 0; key < count; ++key) {
    double sum = 0;
    for (int i = 0; i < head_dim; ++i) sum += double{query[i]} * keys[key * head_dim + i];
    scores[key] = op.scale * sum;
  }
  const double largest = *std::max_element(scores.begin(), scores.end());
  std::vector<double> sums(head_dim);
  double total = 0;
  for (int key = 0; key < count; ++key) {
    const double weight = std::exp(scores[key] - largest);
    total += weight;
    for (int i = 0; i < head_dim; ++i) sums[i] += weight * values[key * head_dim + i];
  }
  for (int i = 0; i < head_dim; ++i) out[i] = static_cast<float>(sums[i] / total);
  if (op.cache.bits != 16) rotate_head(out, head_dim);
}

int first_visible(const Attention& op, int position) {
  return op.window == 0 ? 0 : std::max(0, position - op.window + 1);
}

void attend_group(const Attention& op, const BatchSequence& sequence, int kv_head) {
  const int64_t head_dim = op.cache.head_dim, group = op.heads / op.cache.kv_heads;
  const int first_read = first_visible(op, sequence.start);
  const std::vector<float> keys = read_cache(op, sequence, first_read, kv_head, kKeys);
  const std::vector<float> values = read_cache(op, sequence, first_read, kv_head, kValues);
  for (int offset = 0; offset < sequence.token_count; ++offset) {
    const int token = sequence.first_token + offset, position = sequence.start + offset;
    const int first = first_visible(op, position);
    const int64_t skipped = (first - first_read) * head_dim;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      attend(op, op.queries.row<float>(token) + head * op.cache.stored_dim, &keys[skipped], &values[skipped],
             position - first + 1, op.out.row<float>(token) + head * head_dim);
    }
  }
}

}  // namespace

void run(const RopeAndCache& op) {
  const int64_t head_dim = op.cache.head_dim;
  for (int64_t token = 0; token < op.qkv.rows; ++token) {
    const int32_t cache_row = op.batch.cache_rows.as<int32_t>()[token];
    float* queries = op.queries.row<float>(token);
    std::fill_n(queries, op.queries.columns, 0.0f);
    if (cache_row == kPadding) continue;
    const float* q = op.qkv.row<float>(token);
    const float* k = q + op.heads * head_dim;
    const float* v = k + op.cache.kv_heads * head_dim;
    for (int head = 0; head < op.heads; ++head) {
      std::vector<float> query = rope(op, q + head * head_dim, op.q_norm, token);
      if (op.cache.bits != 16) rotate_head(query.data(), head_dim);
      std::copy(query.begin(), query.end(), queries + head * op.cache.stored_dim);
    }
    for (int head = 0; head < op.cache.kv_heads; ++head) {
      const std::vector<float> key = rope(op, k + head * head_dim, op.k_norm, token);
      write_head(op.cache, key.data(), cached(op.cache, cache_row, head, kKeys));
      write_head(op.cache, v + head * head_dim, cached(op.cache, cache_row, head, kValues));
    }
  }
}

void run(const Attention& op) {
  run(static_cast<const RopeAndCache&>(op));
  for (int64_t index = 0; index < op.batch.sequences.rows; ++index) {
    const BatchSequence& sequence = *op.batch.sequences.row<BatchSequence>(index);
    if (sequence.slot == kPadding) {
      std::fill_n(op.out.row<float>(sequence.first_token), sequence.token_count * op.out.columns, 0.0f);
      continue;
    }
    for (int kv_head = 0; kv_head < op.cache.kv_heads; ++kv_head) attend_group(op, sequence, kv_head);
  }
  for (int64_t token = 0; token < op.out.rows && op.gate; ++token) {
    float* out = op.out.row<float>(token);
    const float* gate = op.gate.row<float>(token);
    for (int64_t i = 0; i < op.out.columns; ++i) out[i] = static_cast<float>(out[i] / (1 + std::exp(-double{gate[i]})));
  }
}

}  // namespace turbo::reference
