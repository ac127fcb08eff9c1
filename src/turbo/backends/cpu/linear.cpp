#include "turbo/backends/cpu/linear.h"

#include <algorithm>

#include "turbo/core/math.h"

namespace turbo::cpu {

StagedProduct::StagedProduct(const Kernels& kernels, const Matrix& matrix, int64_t tokens, uint8_t* room)
    : kernels_(kernels),
      product_(product_for(kernels, matrix.shape.format)),
      layout_(panel_layout(matrix.shape)),
      panels_(matrix.storage->as<uint8_t>()),
      inputs_(room),
      slice_stride_(tokens * product_.input_bytes) {}

void StagedProduct::stage(int64_t token, const float* x) const {
  product_.stage(x, layout_.columns, inputs_ + token * product_.input_bytes, slice_stride_);
}

void StagedProduct::multiply(int64_t first_token, int64_t first_row, LinearBlock block) const {
  block.layout = &layout_;
  block.panels = panels_ + first_row / kPanelRows * layout_.panel_bytes;
  block.inputs = inputs_ + first_token * product_.input_bytes;
  block.slice_stride = slice_stride_;
  alignas(64) float sums[kBlockTokens * kBlockRows];
  product_.multiply(block, sums);
  kernels_.finish(block, sums);
}

void launch(const Resources& cpu, const Linear& op) {
  const int64_t rows = op.matrix->shape.rows;
  const int64_t block_rows = rows < 2 * kTasksPerThread * cpu.pool.threads() * kBlockRows ? kMatrixRows : kBlockRows;
  for (int64_t first = 0; first < op.x.rows; first += kBlockTokens) {
    const int tokens = static_cast<int>(std::min<int64_t>(kBlockTokens, op.x.rows - first));
    const StagedProduct product(cpu.kernels, *op.matrix, tokens, cpu.scratch.as<uint8_t>());
    for_each_token(cpu.pool, tokens, [&](int64_t token) { product.stage(token, op.x.row<float>(first + token)); });
    cpu.pool.run(ceil_div(rows, block_rows), [&](int64_t task) {
      const int64_t row = task * block_rows;
      float* out = op.out.row<float>(first) + (op.epilogue == Epilogue::swiglu ? row / 2 : row);
      product.multiply(0, row,
                       {tokens, static_cast<int>(std::min(block_rows, rows - row)), out, op.out.stride, op.epilogue,
                        op.input_scale, op.output_scale});
    });
  }
}

}  // namespace turbo::cpu
