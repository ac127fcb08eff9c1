// Every op, as a struct of its arguments; a vision encoder's are in vision.h. ops/reference/ is the plain statement of
// what each computes.
//
// "act" is the back end's activation type: fp16 on CUDA, and fp32 elsewhere. Sums are always fp32.
// Tensors are contiguous unless marked strided. Float tensors start on 16 bytes, and so do their rows, except those
// of logits, which may have any width.
#pragma once

#include <variant>

#include "turbo/ops/batch.h"
#include "turbo/ops/delta_net_layout.h"
#include "turbo/ops/kv_layout.h"
#include "turbo/ops/matrix.h"
#include "turbo/ops/sampling.h"
#include "turbo/ops/vision.h"

namespace turbo {

// Replaces each kFromSlot in the batch, and writes its positions and cache rows.
// A padding sequence gets start 0, and its token gets kPadding for both.
// In a round of drafting, each sequence is the one token SlotState::token(round), at position length - 1 + round.
struct BeginStep {
  Batch batch;
  Tensor slots;  // [slots] SlotState
  int round = kNoRound;
};

// pool[target] = pool[source], bit for bit: how a recurrent state is saved and restored.
// No block is a target twice, or both a source and a target.
struct CopyBlocks {
  Tensor pool;    // [blocks, a multiple of 8] f16
  Tensor copies;  // [count] BlockCopy
};

// out[t] = table[ids[t]]. The table may be the output head's matrix.
// An id outside it reads the last row: a sampled id gets here before the host can check it and fail its request.
struct Embed {
  const Matrix* table = nullptr;
  Tensor ids;  // [tokens, 1] i32
  Tensor out;  // [tokens, columns] f32
};

// out[i] = weight * x[r] / sqrt(mean(x[r]^2) + epsilon), where r is rows[i], or i if there are no `rows`.
struct RmsNorm {
  Tensor x;       // [tokens, width] f32
  Tensor rows;    // [count, 1] i32, optional
  Tensor weight;  // [1, width] f32
  float epsilon = 0;
  Tensor out;  // [count, width] act
};

// out[t][c] = x[t][columns[c]], or 0 where columns[c] < 0: the input of a matrix whose columns are reordered.
struct GatherColumns {
  Tensor x;        // [tokens, width] act
  Tensor columns;  // [1, count] i32
  Tensor out;      // [tokens, count] act
};

// What Linear does with y = input_scale * (matrix . x) + bias.
enum class Epilogue {
  store,        // out = y                                              act or f32
  add,          // out += y                                             f32
  swiglu,       // out[i] = output_scale * silu(y[2i]) * y[2i + 1]      act, half as wide as y
  swiglu_onto,  // out = output_scale * silu(out) * y                   act, for a gate that could not be fused
  gelu,         // out = output_scale * y * (1 + erf(y / sqrt(2))) / 2  act
  gelu_tanh,    // likewise, with tanh(sqrt(2 / pi) * (y + 0.044715 * y^3)) for the erf
};

struct Linear {
  Tensor x;  // [tokens, columns] act
  const Matrix* matrix = nullptr;
  Epilogue epilogue = Epilogue::store;
  Tensor out;  // [tokens, rows], strided
  // Powers of two, which keep a feed-forward's hidden activations inside fp16's range.
  float input_scale = 1;
  float output_scale = 1;
};

// A mixture of experts. A token takes the `chosen` experts with the highest scores, the lowest index breaking ties.
// Their weights are the softmax of all its scores, or with `normalize`, of the chosen ones alone. Then
//   y = the sum of weight * down(silu(gate(x)) * up(x)), from the best expert down, + sigmoid(shared_score) * shared.
// If any of a token's scores is not finite, all of its y is NaN, and no other token is affected.
struct MixExperts {
  Tensor x;       // [tokens, hidden] act
  Tensor scores;  // [tokens, experts] f32, strided
  int chosen = 0;
  bool normalize = false;
  // Each holds all the experts, `expert_stride` rows apart, and no bias. Only the chosen ones are read.
  const Matrix* gate_up = nullptr;    // 2 * width rows each, interleaved as for Epilogue::swiglu
  const Matrix* down = nullptr;       // hidden rows each, of width columns
  Tensor shared;                      // [tokens, hidden] f32, strided, optional: the output of an expert that all take
  Tensor shared_score;                // [tokens, 1] f32, strided, and may start anywhere
  Epilogue epilogue = Epilogue::add;  // out += output_scale * y in f32, or `store` in act
  float hidden_scale = 1;             // a power of two, by which fp16 holds the hidden activations
  float output_scale = 1;             // likewise a power of two
  Tensor out;                         // [tokens, hidden], which may be x
};

// out = factor * x, or out += factor * x: how what other ranks computed reaches the residual and the logits.
// Both tensors are strided, and may start anywhere.
struct Scale {
  Tensor x;          // [rows, columns] act or f32
  float factor = 1;  // a power of two
  bool add = false;
  Tensor out;  // [rows, columns] f32
};

// For each head of q and k: RMS norm if it has weights, then RoPE, which turns the pairs (i, i + frequencies.columns)
// by the fp32 product position * frequencies[i] and multiplies them by rope_scale; later dimensions pass through.
// In a batch with rope_shifts, pair i turns as at position + rope_shifts[token][sections.axis(i)].
// Then q goes to `queries`, and k and v to the cache, all padded with zeros to stored_dim.
// With a cache of 8 or 4 bits all three are rotated first, and Attention rotates its output back: see kv_quantize.h.
// A padding token gets zero queries and leaves the cache alone.
struct RopeAndCache {
  Tensor qkv;  // [tokens, (heads + 2 * kv_heads) * head_dim] act, strided
  int heads = 0;
  Tensor q_norm;  // [1, head_dim] f32, optional
  Tensor k_norm;  // likewise
  float epsilon = 0;
  Tensor frequencies;  // [1, at most head_dim / 2] f32
  float rope_scale = 1;
  Batch batch;
  KvCache cache;
  Tensor queries;  // [tokens, heads * stored_dim] act
  RopeSections sections{};
};

// RopeAndCache, and then causal attention over the cache, times sigmoid(gate) if there is one. A back end may keep the
// queries to itself, so `queries` is only room for its work.
// Head h reads KV head h / (heads / kv_heads). A padding token gets zeros.
struct Attention : RopeAndCache {
  float scale = 1;  // of the scores
  int window = 0;   // a token sees this many, itself included; 0 for all
  Tensor gate;      // [tokens, heads * head_dim] act, strided, optional
  Tensor out;       // [tokens, heads * head_dim] act, apart from all the inputs
};

// Gated DeltaNet, between its projections. Each token in turn takes its sequence's state a step on:
//
//   q, k, v = silu(the causal convolution of their inputs), and then q and k are scaled to length 1
//   S      *= exp(-exp(log_rate) * softplus(decay + step_bias))      a head's state, [key_dim, value_dim]
//   S      += k (sigmoid(beta) * (v - S^T k))^T
//   out     = rms_norm(S^T q / sqrt(key_dim)) * norm * silu(gate)
//
// A sequence that starts at 0 has zeros before it. A padding token gets zeros, and touches no state.
// Drafts leave S as it was and save their updates, of which the sequence's next step first applies those `accepted`.
struct DeltaNet {
  Tensor inputs;  // [tokens, shape.input_width()] act
  DeltaNetShape shape;
  Tensor convolution;  // [kConvolutionTaps, shape.channels()] f32, the last for the token itself
  Tensor log_rates;    // [1, value_heads] f32
  Tensor step_biases;  // likewise
  Tensor norm;         // [1, value_dim] f32
  float epsilon = 0;
  Batch batch;
  StateCache state;
  Tensor out;  // [tokens, shape.value_width()] act
};

// Picks the token that follows each row's sequence, less the drafts that the row does not follow. Those that it follows
// count as generated. In a round of drafting it picks the token for position start + 2, after the slot's earlier
// drafts.
//
// Logprobs are the model's own: the log-softmax of the whole row as given, which must be finite. For the choice, ids
// from token_limit on and those that the row's mask lacks are dropped, then come `penalize` and the biases.
// Temperature 0 takes the largest. Otherwise a token's weight is exp((logit - largest) / temperature), and three
// filters apply in turn, each keeping ties: the top_k heaviest; the fewest heaviest that hold top_p of what is left;
// those of at least min_p. The winner has the largest weight / -log1p(-race_uniform). The lowest id breaks every tie.
//
// A padding row changes nothing.
struct Sample {
  Tensor logits;  // [rows, vocabulary] f32, strided; overwritten
  int token_limit = 0;
  Tensor rows;       // [rows] SampleRow
  Tensor biases;     // [any] TokenBias
  Tensor masks;      // [any, mask_words(token_limit)] i32
  Tensor sequences;  // Batch::sequences, after BeginStep
  Tensor slots;      // [slots] SlotState
  Tensor counts;     // [slots, vocabulary] u16
  Tensor chosen;     // [rows] TokenLogprob, whose token may be kNotFinite or kNothingAllowed
  // [rows, kMaxLogprobs] TokenLogprob: the min(logprobs, token_limit) best below token_limit, in any order.
  Tensor best;
  Tensor token_ids;  // Batch::token_ids, after BeginStep
  int round = kNoRound;
};

// Takes what Sample has chosen. A sequence has one row more than it has drafts, and they follow one another.
// Its drafts are accepted for as long as each is what the row before it chose. The rows after those become kRejected.
// The slot then gets its new length and next token, and the counts of its new tokens if the row is penalized.
// In a round of drafting the slot gets only its drafts[round]. Token 0 stands in for a failure.
struct Accept {
  Tensor rows;       // as in Sample
  Tensor chosen;     // likewise
  Tensor sequences;  // likewise
  Tensor token_ids;  // likewise
  Tensor slots;      // likewise
  Tensor counts{};   // likewise, but optional
  // These two are optional, and only rows that are not rejected write to them.
  Tensor next_ids{};     // [tokens, 1] i32: what was chosen to follow each token
  Tensor last_tokens{};  // [sequences, 1] i32: the index in the batch of each one's last token that stands
  int round = kNoRound;
};

using Op = std::variant<BeginStep, CopyBlocks, Embed, RmsNorm, GatherColumns, Linear, MixExperts, Scale, RopeAndCache,
                        Attention, DeltaNet, Sample, Accept, CutPatches, AddAndNorm, PatchRope, PatchAttention>;

}  // namespace turbo
