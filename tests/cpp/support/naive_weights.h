// A TinyModel's tensors in double precision, for oracles that share no code with the runtime.
#pragma once

#include <numeric>

#include "support/tiny_model.h"

namespace turbo::test {

class NaiveWeights {
 public:
  using Vector = std::vector<double>;

  explicit NaiveWeights(TinyModel& model) : model_(model) {}

  Vector float_row(const std::string& name, int64_t row = 0) const {
    const Tensor table = tensor(name);
    std::vector<float> values(table.columns);
    widen(table.row<void>(row), table.dtype, values.data(), table.columns);
    return {values.begin(), values.end()};
  }

  Vector weight_row(const std::string& name, const MatrixFormat& format, int64_t row) const {
    if (format.bits == 0) return float_row(name + ".weight", row);
    const Vector scales = float_row(name + ".scales", row);
    const uint8_t* bytes = tensor(name + ".weight").row<uint8_t>(row);
    const uint8_t* zeros = format.zeros ? tensor(name + ".zeros").row<uint8_t>(row) : nullptr;
    Vector result(scales.size() * format.group);
    for (size_t i = 0; i < result.size(); ++i) {
      const int integer = format.bits == 8 ? bytes[i] : i % 2 ? bytes[i / 2] / 16 : bytes[i / 2] % 16;
      const int zero = zeros ? zeros[i / format.group] : format.bits == 8 ? 128 : 8;
      result[i] = (integer - zero) * scales[i / format.group];
    }
    return result;
  }

  std::vector<Vector> project(const std::string& name, const ProjectionSpec& projection,
                              std::vector<Vector> inputs) const {
    if (!projection.column_order.empty()) {
      const int32_t* order = tensor(projection.column_order).as<int32_t>();
      for (Vector& input : inputs) {
        const Vector x = input;
        for (size_t i = 0; i < x.size(); ++i) input[i] = x[order[i]];
      }
    }
    const int64_t rows = tensor(name + ".weight").rows;
    std::vector<Vector> outputs(inputs.size(), projection.bias ? float_row(name + ".bias") : Vector(rows));
    for (int64_t row = 0; row < rows; ++row) {
      const Vector weights = weight_row(name, projection.format, row);
      for (size_t i = 0; i < inputs.size(); ++i) {
        outputs[i][row] += std::inner_product(weights.begin(), weights.end(), inputs[i].begin(), 0.0);
      }
    }
    return outputs;
  }

  Vector project(const std::string& name, const ProjectionSpec& projection, const Vector& x) const {
    return project(name, projection, std::vector<Vector>{x}).front();
  }

 private:
  Tensor tensor(const std::string& name) const { return model_.read(name).tensor; }

  TinyModel& model_;
};

}  // namespace turbo::test
