// A vision encoder's light ops. Each kernel has a block for each row, and is bound by memory.
#include "turbo/backends/cuda/float4.cuh"
#include "turbo/backends/cuda/kernels.h"
#include "turbo/backends/cuda/reduce.cuh"

namespace turbo::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHeld = 8;  // vectors of four that a thread keeps in registers: a row of 4,096 in all

// Tensor's own accessors are for the host.
template <class T>
__device__ T* row_of(const Tensor& table, int64_t row, int element_bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(table.data) + row * table.stride * element_bytes);
}
__device__ float4* floats(const Tensor& table, int64_t row = 0) { return row_of<float4>(table, row, sizeof(float)); }
__device__ uint2* halves(const Tensor& table, int64_t row) { return row_of<uint2>(table, row, sizeof(half)); }

__device__ float4 all(float value) { return {value, value, value, value}; }

// The mean of a row of `width`, from each thread's sums.
__device__ float row_mean(float4 sums, int64_t width) {
  return block_reduce<kThreads>(sums.x + sums.y + sums.z + sums.w, [](float a, float b) { return a + b; }) / width;
}

__device__ float4 mix(const Between& between, float4 low, float4 high) {
  return all(1 - between.fraction) * low + all(between.fraction) * high;
}

// Unless told that one block a multiprocessor will do, the compiler spills registers to fit more.
__global__ void __launch_bounds__(kThreads, 1) cut_patches(const CutPatches op) {
  const PatchGrid::Place place = op.grid.place(op.first_row + blockIdx.x);
  half* values = row_of<half>(op.patches, blockIdx.x, sizeof(half));
  float4* residual = floats(op.residual, blockIdx.x);
  const int patch = op.patch, area = place.y < 0 ? 0 : patch * patch, vectors = op.residual.columns / 4;
  for (int i = threadIdx.x; i < area; i += kThreads) {
    const uint8_t* line = row_of<uint8_t>(op.pixels, (place.tile * op.grid.height + place.y) * patch + i / patch, 1);
    const uint8_t* pixel = line + (place.x * patch + i % patch) * kColours;
#pragma unroll
    for (int colour = 0; colour < kColours; ++colour) {
      values[colour * area + i] = __float2half(pixel[colour] * op.gain[colour] + op.offset[colour]);
    }
  }
  for (int i = kColours * area + threadIdx.x; i < op.patches.columns; i += kThreads) values[i] = __float2half(0);

  if (place.y < 0) {
    for (int i = threadIdx.x; i < vectors; i += kThreads) residual[i] = floats(op.class_token)[i];
    return;
  }
  const Between down(place.y, op.grid.height, op.side), across(place.x, op.grid.width, op.side);
  for (int i = threadIdx.x; i < vectors; i += kThreads) {
    const auto along = [&](int y) {
      return mix(across, floats(op.positions, y * op.side + across.low)[i],
                 floats(op.positions, y * op.side + across.high)[i]);
    };
    residual[i] = mix(down, along(down.low), along(down.high));
  }
}

// Only what a row has beyond its held vectors is read again.
__global__ void __launch_bounds__(kThreads) add_and_norm(const AddAndNorm op) {
  float4* residual = floats(op.residual, blockIdx.x);
  uint2* x = halves(op.x, blockIdx.x);
  const float4 *gains = floats(op.gains), *weight = floats(op.weight), *bias = floats(op.bias);
  const int vectors = op.x.columns / 4, first_unheld = threadIdx.x + kHeld * kThreads;
  const auto added = [&](int index) {
    return residual[index] + all(op.factor) * (gains ? gains[index] : all(1)) * widened(x[index]);
  };

  // Every load comes before the first store, which the compiler would not move them past.
  float4 held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int index = threadIdx.x + i * kThreads;
    held[i] = index < vectors ? added(index) : float4{};
  }
#pragma unroll 1
  for (int index = first_unheld; index < vectors; index += kThreads) residual[index] = added(index);
  const auto for_each = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = threadIdx.x + i * kThreads;
      if (index < vectors) visit(index, held[i]);
    }
#pragma unroll 1
    for (int index = first_unheld; index < vectors; index += kThreads) visit(index, residual[index]);
  };

  float4 sums{}, squares{};
  for_each([&](int index, float4 value) {
    residual[index] = value;
    sums = sums + value;
  });
  const float4 centre = all(bias ? row_mean(sums, op.x.columns) : 0);
  for_each([&](int, float4 value) { squares = squares + (value - centre) * (value - centre); });
  const float4 scale = all(rsqrtf(row_mean(squares, op.x.columns) + op.epsilon));
  for_each([&](int index, float4 value) {
    x[index] = narrowed((value - centre) * scale * weight[index] + (bias ? bias[index] : float4{}));
  });
}

// blockIdx.y is 0 for queries, and 1 for keys. A thread takes four pairs at a time.
__global__ void __launch_bounds__(kThreads) patch_rope(const PatchRope op) {
  static_assert(kThreads >= kMaxPatchHeadDim / 2);
  __shared__ float4 cosines[kMaxPatchHeadDim / 8], sines[kMaxPatchHeadDim / 8];
  uint2* x = blockIdx.y == 0 ? halves(op.queries, blockIdx.x) : halves(op.keys, blockIdx.x);
  const float4* norm = blockIdx.y == 0 ? floats(op.q_norm) : floats(op.k_norm);
  const int vectors = op.keys.columns / 4, half_head = vectors / op.heads / 2, quarter = op.frequencies.columns;

  if (const int pair = threadIdx.x; pair < 4 * half_head) {
    float angle = 0;
    if (op.frequencies.data) {
      const PatchGrid::Place place = op.grid.place(op.first_row + blockIdx.x);
      angle = (pair < quarter ? place.y : place.x) * static_cast<const float*>(op.frequencies.data)[pair % quarter];
    }
    sincosf(angle, reinterpret_cast<float*>(sines) + pair, reinterpret_cast<float*>(cosines) + pair);
  }
  float4 scale{};
  if (norm) {
    float4 squares{};
    for (int i = threadIdx.x; i < vectors; i += kThreads) squares = squares + widened(x[i]) * widened(x[i]);
    scale = all(rsqrtf(row_mean(squares, op.keys.columns) + op.epsilon));
  }
  __syncthreads();

  const auto load = [&](int index) { return norm ? widened(x[index]) * scale * norm[index] : widened(x[index]); };
  for (int i = threadIdx.x; i < vectors / 2; i += kThreads) {
    const int within = i % half_head, first = 2 * i - within, second = first + half_head;
    const float4 a = load(first), b = load(second);
    x[first] = narrowed(a * cosines[within] - b * sines[within]);
    x[second] = narrowed(b * cosines[within] + a * sines[within]);
  }
}

}  // namespace

void launch(const CutPatches& op, const Launcher& launcher) {
  launcher("CutPatches", cut_patches, op.patches.rows, kThreads, 0, op);
}

void launch(const AddAndNorm& op, const Launcher& launcher) {
  launcher("AddAndNorm", add_and_norm, op.x.rows, kThreads, 0, op);
}

void launch(const PatchRope& op, const Launcher& launcher) {
  launcher("PatchRope", patch_rope, dim3(op.queries.rows, 2), kThreads, 0, op);
}

void load_vision_kernels() {
  load_kernel(cut_patches);
  load_kernel(add_and_norm);
  load_kernel(patch_rope);
}

}  // namespace turbo::cuda
