#include <cmath>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {

void run(const RmsNorm& op) {
  const int64_t width = op.x.columns;
  const float* weight = op.weight.as<float>();
  for (int64_t row = 0; row < op.out.rows; ++row) {
    const float* x = op.x.row<float>(op.rows ? op.rows.as<int32_t>()[row] : row);
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += double{x[i]} * x[i];
    const double rms = std::sqrt(squares / width + op.epsilon);
    for (int64_t i = 0; i < width; ++i) op.out.row<float>(row)[i] = static_cast<float>(weight[i] * (x[i] / rms));
  }
}

void run(const GatherColumns& op) {
  const int32_t* columns = op.columns.as<int32_t>();
  for (int64_t token = 0; token < op.out.rows; ++token) {
    const float* x = op.x.row<float>(token);
    for (int64_t i = 0; i < op.out.columns; ++i) op.out.row<float>(token)[i] = columns[i] < 0 ? 0 : x[columns[i]];
  }
}

void run(const Scale& op) {
  for (int64_t row = 0; row < op.x.rows; ++row) {
    float* out = op.out.row<float>(row);
    for (int64_t i = 0; i < op.x.columns; ++i) out[i] = op.factor * op.x.row<float>(row)[i] + (op.add ? out[i] : 0);
  }
}

}  // namespace turbo::reference
