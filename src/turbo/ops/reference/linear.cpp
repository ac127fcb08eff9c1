#include <algorithm>
#include <cmath>
#include <vector>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {
namespace {

void dequantize(const HostMatrix& part, int64_t row, float* weights) {
  const MatrixFormat& format = part.shape.format;
  std::vector<float> scales(part.scales.columns);
  widen(part.scales.row<void>(row), format.dtype, scales.data(), part.scales.columns);
  const uint8_t* bytes = part.weight.row<uint8_t>(row);
  for (int64_t column = 0; column < part.shape.columns; ++column) {
    const int64_t group = column / format.group;
    const int integer = format.bits == 8 ? bytes[column] : bytes[column / 2] >> (column % 2 * 4) & 15;
    const int zero = format.zeros ? part.zeros.row<uint8_t>(row)[group] : 1 << (format.bits - 1);
    weights[column] = (format.fp8 ? e4m3_to_f32(integer) : static_cast<float>(integer - zero)) * scales[group];
  }
}

double product(const Linear& op, int64_t token, int64_t row) {
  const int64_t columns = op.matrix->shape.columns;
  const float* weights = stored_row(*op.matrix, row);
  const float* x = op.x.row<float>(token);
  double sum = 0;
  for (int64_t column = 0; column < columns; ++column) sum += double{weights[column]} * x[column];
  return op.input_scale * sum + weights[columns];
}

double silu(double x) { return x / (1 + std::exp(-x)); }

double gelu(double x) { return x * (1 + std::erf(x / std::sqrt(2.0))) / 2; }

double gelu_tanh(double x) { return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2; }

double result(const Linear& op, int64_t token, int64_t i, double before) {
  switch (op.epilogue) {
    case Epilogue::add: return before + product(op, token, i);
    case Epilogue::swiglu: return op.output_scale * silu(product(op, token, 2 * i)) * product(op, token, 2 * i + 1);
    case Epilogue::swiglu_onto: return op.output_scale * silu(before) * product(op, token, i);
    case Epilogue::gelu: return op.output_scale * gelu(product(op, token, i));
    case Epilogue::gelu_tanh: return op.output_scale * gelu_tanh(product(op, token, i));
    case Epilogue::store: break;
  }
  return product(op, token, i);
}

}  // namespace

void pack(Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) {
  const int64_t columns = part.shape.columns;
  for (int64_t row = 0; row < part.shape.rows; ++row) {
    float* weights = stored_row(matrix, first_row + row * row_step);
    if (part.shape.format.quantized()) {
      dequantize(part, row, weights);
    } else {
      widen(part.weight.row<void>(row), part.weight.dtype, weights, columns);
    }
    if (part.bias) widen(part.bias.row<void>(row), part.bias.dtype, weights + columns, 1);
  }
}

void run(const Embed& op) {
  for (int64_t token = 0; token < op.out.rows; ++token) {
    // A sampled id gets here before the host has checked it, so one outside the table reads the last row.
    const int64_t row = std::min<int64_t>(op.ids.as<uint32_t>()[token], op.table->shape.rows - 1);
    std::copy_n(stored_row(*op.table, row), op.out.columns, op.out.row<float>(token));
  }
}

void run(const Linear& op) {
  for (int64_t token = 0; token < op.out.rows; ++token) {
    float* out = op.out.row<float>(token);
    for (int64_t i = 0; i < op.out.columns; ++i) out[i] = static_cast<float>(result(op, token, i, out[i]));
  }
}

}  // namespace turbo::reference
