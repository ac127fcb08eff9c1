// The inner loops, which are compiled once for each instruction set. They see plain pointers and structs alone: an
// inline function shared with other code could be linked in its AVX2 form, and run on a processor that lacks it.
#pragma once

#include <cstdint>

#include "turbo/ops/cpu_layout.h"
#include "turbo/ops/ops.h"

namespace turbo::cpu {

inline constexpr int kBlockRows = 4 * kPanelRows;  // so that a block's sums fit on the stack

// Some tokens and some rows of a Linear.
struct LinearBlock {
  int tokens;  // at most kBlockTokens
  int rows;    // at most kBlockRows
  float* out;
  int64_t out_stride;
  Epilogue epilogue;
  float input_scale = 1;
  float output_scale = 1;
  const PanelLayout* layout = nullptr;
  const uint8_t* panels = nullptr;
  const uint8_t* inputs = nullptr;  // the first token's first slice, as Product::stage left it
  int64_t slice_stride = 0;
};

// The kernels for one format of weights.
struct Product {
  InputRounding rounding;
  int64_t input_bytes;  // of one token's slice
  // Rounds one token's inputs, and cuts them into slices.
  void (*stage)(const float* x, int64_t columns, uint8_t* inputs, int64_t slice_stride);
  // sums: [tokens, kBlockRows]
  void (*multiply)(const LinearBlock& block, float* sums);
};

inline constexpr int kBlockQueries = 24;

// The positions from `begin` up to `end`.
struct Range {
  int begin;
  int end;
};

// Some queries of one sequence that read the same KV head.
// Both tiles of a page are panels of fp16 weights, so attention is two products with Linear's inner loop:
// keys are [kPageTokens / kPanelRows][dim][kPanelRows], and values [dim / kPanelRows][kPageTokens][kPanelRows].
// With 8 or 4 bits, a tile is its codes and then its scales, as [groups][kPageTokens]. The codes of keys are
// [kPageTokens / kPanelRows][groups][a group's bytes][kPanelRows], and those of values
// [groups][kPageTokens][a group's bytes]. With 4 bits, byte i of a group holds its dimensions i and i + kPanelRows.
struct AttentionBlock {
  int count;  // at most kBlockQueries
  int dim;
  int bits;  // 32 for tiles of fp32, in the order of fp16's
  float scale;
  const int32_t* page_table;
  const uint8_t* tiles;  // this head's, in page 0
  int64_t page_bytes;
  int64_t tile_bytes;
  Range visible[kBlockQueries];  // neither bound falls from one query to the next
  float queries[kBlockQueries][kInputFloats];
};

// One value head of one sequence.
struct DeltaNetHead {
  using Channels = float[3][kMaxDeltaNetDim];  // its query, key and value

  int key_dim;
  int value_dim;
  float epsilon;
  const float* norm;
  float* rows[kMaxDeltaNetDim];  // of its state: kStateUnit values each, zero from value_dim on
  Channels taps[kConvolutionTaps];
  Channels window[kConvolutionTaps];  // the latest inputs, in a ring by position
};

// What a draft saves: state = decay * state + key delta^T.
struct DeltaNetUpdate {
  float* decay;
  float* key;    // [kStateUnit]
  float* delta;  // likewise
};

struct DeltaNetToken {
  int position;
  float beta;
  float decay;  // the factor itself
  const float* gate;
  float* out;
  float* const* rows;            // where the updated state goes: the head's rows, or others
  const DeltaNetUpdate* update;  // to be filled in, or null
};

struct Kernels {
  const char* isa;

  Product f32, f16, bf16, fp8, int8, int4;
  // Applies the epilogue.
  void (*finish)(const LinearBlock& block, const float* sums);

  // RMS norm. `out` may be `x`.
  void (*normalize)(const float* x, const float* weight, int64_t count, float epsilon, float* out);
  // Turns each pair (i, i + pairs) of a head.
  void (*turn)(const float* cos, const float* sin, int64_t pairs, float* head);
  // Writes token `offset` of a head's two fp16 tiles.
  void (*cache_f16)(const float* key, const float* value, int head_dim, int offset, uint16_t* tiles);

  // Each query's softmax over one span: its state, and [count, dim] sums of weighted values, not yet normalised.
  void (*attend)(const AttentionBlock& block, int span, SoftmaxState* states, float* sums);

  float (*largest)(const float* x, int64_t count);
  // The sum of exp(x - largest), or NaN unless every x is finite.
  double (*sum_exp)(const float* x, int64_t count, float largest);
  // x = exp((x - largest) / temperature)
  void (*weigh)(float* x, int64_t count, float largest, float temperature);

  void (*delta_net)(const DeltaNetHead& head, const DeltaNetToken& token);
  void (*delta_net_replay)(const DeltaNetHead& head, const DeltaNetUpdate& update);
  // x *= sigmoid(gate)
  void (*sigmoid_gate)(const float* gate, float* x, int64_t count);
};

// The values of TURBO_ISA. The last adds VNNI, and BF16 where it pays.
inline constexpr const char* kInstructionSets[] = {"scalar", "avx2", "avx512bw", "avx512"};

// The best that this processor runs, up to `cap`: a value of TURBO_ISA, which may be null or empty.
Kernels choose_kernels(const char* cap);

const Product& product_for(const Kernels& kernels, const MatrixFormat& format);

}  // namespace turbo::cpu
