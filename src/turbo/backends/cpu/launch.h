// The ops of the CPU back end. Each cuts its work into tasks, in a way that changes no result.
#pragma once

#include <algorithm>

#include "turbo/backends/cpu/kernels.h"
#include "turbo/backends/cpu/thread_pool.h"
#include "turbo/ops/ops.h"

namespace turbo::cpu {

// Enough tasks that the threads finish close together.
inline constexpr int64_t kTasksPerThread = 4;

struct Resources {
  const Kernels& kernels;
  ThreadPool& pool;
  const Tensor& scratch;
};

// For light work. One token is too little for a task, and kPanelRows share the cache lines of a panel of keys.
template <class Body>
void for_each_token(ThreadPool& pool, int64_t tokens, const Body& body) {
  const int64_t each = std::clamp<int64_t>(ceil_div(tokens, pool.threads()), 2, kPanelRows);
  pool.run(ceil_div(tokens, each), [&](int64_t task) {
    for (int64_t token = task * each; token < std::min((task + 1) * each, tokens); ++token) body(token);
  });
}

void pack(ThreadPool& pool, Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step);

void launch(const Resources& cpu, const BeginStep& op);
void launch(const Resources& cpu, const CopyBlocks& op);
void launch(const Resources& cpu, const Embed& op);
void launch(const Resources& cpu, const RmsNorm& op);
void launch(const Resources& cpu, const GatherColumns& op);
void launch(const Resources& cpu, const Linear& op);
void launch(const Resources& cpu, const MixExperts& op);
void launch(const Resources& cpu, const Scale& op);
void launch(const Resources& cpu, const RopeAndCache& op);
void launch(const Resources& cpu, const Attention& op);
void launch(const Resources& cpu, const DeltaNet& op);
void launch(const Resources& cpu, const Sample& op);
void launch(const Resources& cpu, const Accept& op);
void launch(const Resources& cpu, const CutPatches& op);
void launch(const Resources& cpu, const AddAndNorm& op);
void launch(const Resources& cpu, const PatchRope& op);
void launch(const Resources& cpu, const PatchAttention& op);

}  // namespace turbo::cpu
