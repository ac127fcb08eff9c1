#include <algorithm>

#include "turbo/backends/cuda/kernels.h"

namespace turbo::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kHeld = 4;  // vectors of a row that a thread keeps in registers
constexpr int kGatherThreads = 256;
constexpr int kScaleThreads = 256;

__device__ float sum_of_squares(float4 x) { return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w; }

__device__ uint2 normalized(float4 x, float4 weight, float scale) {
  return {pack_halves(x.x * scale * weight.x, x.y * scale * weight.y),
          pack_halves(x.z * scale * weight.z, x.w * scale * weight.w)};
}

// A block for each row, of `vectors` groups of four. A decode step waits for this kernel twice a layer, so it makes
// one trip to memory and has one barrier. Only what a row has beyond 16,384 columns is read twice.
__global__ void __launch_bounds__(kMaxThreads)
    rms_norm(const float4* x, const int32_t* rows, const float4* __restrict__ weight, int vectors, float inverse_width,
             float epsilon, uint2* out) {
  __shared__ float warp_sums[kMaxThreads / kWarp];
  const auto hold = [&](const float4* row, float4(&values)[kHeld]) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = threadIdx.x + i * blockDim.x;
      values[i] = index < vectors ? row[index] : float4{};
    }
  };
  float4 held[kHeld], weights[kHeld];
  hold(weight, weights);
  await_inputs();
  x += int64_t{rows ? rows[blockIdx.x] : static_cast<int32_t>(blockIdx.x)} * vectors;
  out += int64_t{blockIdx.x} * vectors;
  hold(x, held);
  const int first_unheld = threadIdx.x + kHeld * blockDim.x;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) sum += sum_of_squares(held[i]);
#pragma unroll 1
  for (int index = first_unheld; index < vectors; index += kMaxThreads) sum += sum_of_squares(x[index]);

  const unsigned lane = threadIdx.x % kWarp;
  sum = warp_sum(sum);
  if (lane == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = warp_sum(lane < blockDim.x / kWarp ? warp_sums[lane] : 0);
  const float scale = rsqrtf(sum * inverse_width + epsilon);

#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int index = threadIdx.x + i * blockDim.x;
    if (index < vectors) out[index] = normalized(held[i], weights[i], scale);
  }
#pragma unroll 1
  for (int index = first_unheld; index < vectors; index += kMaxThreads) {
    out[index] = normalized(x[index], weight[index], scale);
  }
}

// A thread for each pair of a token's `pairs` * 2 outputs; blockIdx.x is the token.
__global__ void __launch_bounds__(kGatherThreads)
    gather_columns(const uint16_t* x, int64_t width, const int32_t* __restrict__ columns, int pairs, ushort2* out) {
  await_inputs();
  const int pair = blockIdx.y * kGatherThreads + threadIdx.x;
  if (pair >= pairs) return;
  x += blockIdx.x * width;
  const auto value = [&](int32_t column) { return column < 0 ? uint16_t{0} : x[column]; };
  out[int64_t{blockIdx.x} * pairs + pair] = {value(columns[2 * pair]), value(columns[2 * pair + 1])};
}

// A thread for each kHeld columns, which it loads together; blockIdx.x is the row.
template <class Element>
__global__ void __launch_bounds__(kScaleThreads)
    scale_rows(const Element* __restrict__ x, int64_t x_stride, int columns, float factor, bool add,
               float* __restrict__ out, int64_t out_stride) {
  x += blockIdx.x * x_stride;
  out += blockIdx.x * out_stride;
  const int first = blockIdx.y * kHeld * kScaleThreads + threadIdx.x;
  float results[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + i * kScaleThreads;
    results[i] = column < columns ? factor * static_cast<float>(x[column]) + (add ? out[column] : 0) : 0;
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = first + i * kScaleThreads;
    if (column < columns) out[column] = results[i];
  }
}

template <class Element>
void launch_scale(const Scale& op, const Launcher& launcher) {
  launcher("Scale", scale_rows<Element>, dim3(op.x.rows, ceil_div(op.x.columns, kHeld * kScaleThreads)), kScaleThreads,
           0, op.x.as<Element>(), op.x.stride, static_cast<int>(op.x.columns), op.factor, op.add, op.out.as<float>(),
           op.out.stride);
}

}  // namespace

void launch(const RmsNorm& op, const Launcher& launcher) {
  const int vectors = static_cast<int>(op.x.columns / 4);
  const int threads = std::min(round_up(ceil_div(vectors, kHeld), int{kWarp}), int{kMaxThreads});
  launcher.early("RmsNorm", rms_norm, op.out.rows, threads, 0, op.x.as<float4>(), op.rows.as<int32_t>(),
                 op.weight.as<float4>(), vectors, 1.0f / op.x.columns, op.epsilon, op.out.as<uint2>());
}

void launch(const GatherColumns& op, const Launcher& launcher) {
  const int pairs = static_cast<int>(op.out.columns / 2);
  launcher.early("GatherColumns", gather_columns, dim3(op.out.rows, ceil_div(pairs, kGatherThreads)), kGatherThreads, 0,
                 op.x.as<uint16_t>(), op.x.columns, op.columns.as<int32_t>(), pairs, op.out.as<ushort2>());
}

void launch(const Scale& op, const Launcher& launcher) {
  op.x.dtype == DType::f32 ? launch_scale<float>(op, launcher) : launch_scale<half>(op, launcher);
}

void load_norm_kernels() {
  load_kernel(rms_norm);
  load_kernel(gather_columns);
  load_kernel(scale_rows<float>);
  load_kernel(scale_rows<half>);
}

}  // namespace turbo::cuda
