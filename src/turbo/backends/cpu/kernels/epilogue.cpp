#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/functions.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

// Writes result(y, before) for each vector of outputs: y(k) is the k-th vector of the RowsEach that make it, and
// before() is what the output holds.
template <int RowsEach, class Result>
TURBO_INLINE void write_outputs(const LinearBlock& block, const float* sums, Result result) {
  const int width = block.rows / RowsEach;
  const int64_t stride = block.out_stride;
  const float input_scale = block.input_scale;
  alignas(64) float biases[kBlockRows] = {};
  for (int row = 0; row < block.rows; row += kPanelRows) {
    std::memcpy(biases + row, block.panels + row / kPanelRows * block.layout->panel_bytes, kBiasBytes);
  }
  float* out = block.out;
  for (const float* end = sums + block.tokens * kBlockRows; sums != end; sums += kBlockRows, out += stride) {
    for (int i = 0; i < width; i += kLanes) {
      const auto y = [&](int k) {
        const int row = RowsEach * i + k * kLanes;
        return load(sums + row) * input_scale + load(biases + row);
      };
      store_some(out + i, width - i, result(y, [&] { return load_some(out + i, width - i, 0); }));
    }
  }
}

}  // namespace

__attribute__((flatten)) void finish(const LinearBlock& block, const float* sums) {
  const float scale = block.output_scale;
  switch (block.epilogue) {
    case Epilogue::store: return write_outputs<1>(block, sums, [](auto y, auto) { return y(0); });
    case Epilogue::add: return write_outputs<1>(block, sums, [](auto y, auto before) { return y(0) + before(); });
    case Epilogue::swiglu:
      return write_outputs<2>(block, sums, [=](auto y, auto) {
        return scale * silu(every_other<0>(y(0), y(1))) * every_other<1>(y(0), y(1));
      });
    case Epilogue::swiglu_onto:
      return write_outputs<1>(block, sums, [=](auto y, auto before) { return scale * silu(before()) * y(0); });
    case Epilogue::gelu: return write_outputs<1>(block, sums, [=](auto y, auto) { return scale * gelu(y(0)); });
    case Epilogue::gelu_tanh:
      return write_outputs<1>(block, sums, [=](auto y, auto) { return scale * gelu_tanh(y(0)); });
  }
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
