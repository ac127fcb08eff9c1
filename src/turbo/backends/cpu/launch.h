// The ops of the CPU back end. Each cuts its work into tasks, in a way that changes no result.
#pragma once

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
