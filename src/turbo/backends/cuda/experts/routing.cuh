// From tokens to slots, and back.
#pragma once

#include "turbo/backends/cuda/launch.cuh"
#include "turbo/ops/experts.h"
#include "turbo/ops/ops.h"

namespace turbo::cuda {

// The tables that ExpertScratch describes.
struct Routing {
  ExpertChoice* choices;
  int* slot_tokens;
  ExpertTile* tiles;
  int* tile_count;
};

// Fills the tables, with tiles of at most `tile_slots`.
void launch_routing(const MixExperts& op, const Routing& routing, int tile_slots, const Launcher& launcher);

// out[slot] = x[the slot's token]
void launch_gather(const Tensor& x, const Routing& routing, const Tensor& out, const Launcher& launcher);

// The sum of each token's terms, from its best expert down.
struct Mixture {
  Mixture(const MixExperts& op, const Routing& routing, const float* slot_terms)
      : choices(routing.choices),
        terms(slot_terms),
        shared(op.shared.as<float>()),
        shared_score(op.shared_score.as<float>()),
        shared_stride(op.shared.stride),
        shared_score_stride(op.shared_score.stride),
        out(op.out.data),
        tokens(static_cast<int>(op.x.rows)),
        hidden(static_cast<int>(op.x.columns)),
        chosen(op.chosen),
        adds(op.epilogue == Epilogue::add),
        output_scale(op.output_scale) {}

  // Four outputs, from a multiple of four. Other blocks of the same kernel may have written the terms.
  __device__ void store(int token, int column) const {
    float4 y{};
    const auto add = [&y](float weight, float4 term) {
      y = {y.x + weight * term.x, y.y + weight * term.y, y.z + weight * term.z, y.w + weight * term.w};
    };
    constexpr int kAtOnce = 8;  // so that their loads overlap
#pragma unroll 1
    for (int first = 0; first < chosen; first += kAtOnce) {
      ExpertChoice own[kAtOnce];
      float4 parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) own[i] = choices[token * chosen + min(first + i, chosen - 1)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        parts[i] = __ldcg(reinterpret_cast<const float4*>(terms + int64_t{own[i].slot} * hidden + column));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < chosen) add(own[i].weight, parts[i]);
      }
    }
    if (shared) {
      add(1 / (1 + expf(-shared_score[token * shared_score_stride])),
          *reinterpret_cast<const float4*>(shared + token * shared_stride + column));
    }
    y = {y.x * output_scale, y.y * output_scale, y.z * output_scale, y.w * output_scale};
    const int64_t quad = (int64_t{token} * hidden + column) / 4;
    if (adds) {
      add(1, static_cast<float4*>(out)[quad]);
      static_cast<float4*>(out)[quad] = y;
    } else {
      static_cast<uint2*>(out)[quad] = {pack_halves(y.x, y.y), pack_halves(y.z, y.w)};
    }
  }

  const ExpertChoice* choices;
  const float *terms, *shared, *shared_score;
  int64_t shared_stride, shared_score_stride;
  void* out;
  int tokens, hidden, chosen;
  bool adds;
  float output_scale;
};

void launch_mixture(const Mixture& mixture, const Launcher& launcher);

void load_routing_kernels();

}  // namespace turbo::cuda
