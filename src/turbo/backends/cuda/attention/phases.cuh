// What the files of this folder offer to attention.cu.
#pragma once

#include "turbo/backends/cuda/attention/softmax.cuh"
#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/ops.h"

namespace turbo::cuda::attention {

// An Attention op, as both kernels take it.
template <int kDim>
struct Operands {
  explicit Operands(const Attention& op)
      : queries(op.queries.as<Chunk>()),
        sequences(op.batch.sequences.as<BatchSequence>()),
        tables(op.batch.pages.as<int32_t>()),
        pages(op.cache),
        out(op.out.as<half>()),
        scoring(op),
        heads(op.heads),
        group(op.heads / op.cache.kv_heads),
        head_dim(op.cache.head_dim) {}

  const Chunk* queries;
  const BatchSequence* sequences;
  const int32_t* tables;
  Pages<kDim> pages;
  half* out;
  Scoring scoring;
  int heads;
  int group;  // query heads for each KV head
  int head_dim;
};

void launch_decode(const Attention& op, const Launcher& launcher);
void launch_prefill(const Attention& op, const Launcher& launcher);
void launch_rotate_back(const Attention& op, const Launcher& launcher);

void load_decode_kernels();
void load_prefill_kernels();
void load_rope_kernels();
void load_rotate_back_kernel();

}  // namespace turbo::cuda::attention
