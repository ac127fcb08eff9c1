#include <algorithm>
#include <cmath>
#include <vector>

#include "turbo/ops/reference/kernels.h"

namespace turbo::reference {
namespace {

double root_mean_square(const std::vector<double>& x, float epsilon) {
  double squares = 0;
  for (const double value : x) squares += value * value;
  return std::sqrt(squares / x.size() + epsilon);
}

void norm_and_turn(const PatchRope& op, const Tensor& table, const Tensor& norm, int row) {
  std::vector<double> x(table.row<float>(row), table.row<float>(row) + table.columns);
  if (norm) {
    const double rms = root_mean_square(x, op.epsilon);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= norm.as<float>()[i] / rms;
  }
  const int64_t quarter = op.frequencies.columns;
  for (int64_t i = 0; i < 2 * quarter; ++i) {
    const PatchGrid::Place place = op.grid.place(op.first_row + row);
    const double angle = static_cast<float>(i < quarter ? place.y : place.x) * op.frequencies.as<float>()[i % quarter];
    for (int head = 0; head < op.heads; ++head) {
      double* pair = &x[head * 4 * quarter + i];
      const double first = pair[0], second = pair[2 * quarter];
      pair[0] = first * std::cos(angle) - second * std::sin(angle);
      pair[2 * quarter] = second * std::cos(angle) + first * std::sin(angle);
    }
  }
  std::copy(x.begin(), x.end(), table.row<float>(row));
}

}  // namespace

void run(const CutPatches& op) {
  const int patch = op.patch;
  for (int row = 0; row < op.patches.rows; ++row) {
    float *values = op.patches.row<float>(row), *residual = op.residual.row<float>(row);
    std::fill_n(values, op.patches.columns, 0.f);
    const auto [tile, y, x] = op.grid.place(op.first_row + row);
    if (y < 0) {
      std::copy_n(op.class_token.as<float>(), op.residual.columns, residual);
      continue;
    }
    for (int i = 0; i < kColours * patch * patch; ++i) {
      const int colour = i / (patch * patch);
      const uint8_t* line = op.pixels.row<uint8_t>((tile * op.grid.height + y) * patch + i / patch % patch);
      values[i] = static_cast<float>(line[(x * patch + i % patch) * kColours + colour] * double{op.gain[colour]} +
                                     op.offset[colour]);
    }
    const Between down(y, op.grid.height, op.side), across(x, op.grid.width, op.side);
    for (int64_t i = 0; i < op.residual.columns; ++i) {
      const auto along = [&](int line) {
        return (1.0 - across.fraction) * op.positions.row<float>(line * op.side + across.low)[i] +
               double{across.fraction} * op.positions.row<float>(line * op.side + across.high)[i];
      };
      residual[i] = static_cast<float>((1.0 - down.fraction) * along(down.low) + down.fraction * along(down.high));
    }
  }
}

void run(const AddAndNorm& op) {
  const int64_t width = op.x.columns;
  for (int64_t row = 0; row < op.x.rows; ++row) {
    float *residual = op.residual.row<float>(row), *x = op.x.row<float>(row);
    double mean = 0;
    for (int64_t i = 0; i < width; ++i) {
      residual[i] =
          static_cast<float>(residual[i] + double{op.factor} * (op.gains ? op.gains.as<float>()[i] : 1) * x[i]);
      mean += double{residual[i]} / width;
    }
    std::vector<double> r(width);
    for (int64_t i = 0; i < width; ++i) r[i] = residual[i] - (op.bias ? mean : 0);
    const double rms = root_mean_square(r, op.epsilon);
    for (int64_t i = 0; i < width; ++i) {
      x[i] = static_cast<float>(op.weight.as<float>()[i] * r[i] / rms + (op.bias ? op.bias.as<float>()[i] : 0));
    }
  }
}

void run(const PatchRope& op) {
  for (int row = 0; row < op.queries.rows; ++row) {
    norm_and_turn(op, op.queries, op.q_norm, row);
    norm_and_turn(op, op.keys, op.k_norm, row);
  }
}

void run(const PatchAttention& op) {
  const int64_t queries = op.queries.rows / op.tiles, keys = op.keys.rows / op.tiles, dim = op.out.columns / op.heads;
  std::vector<double> scores(keys);
  for (int64_t row = 0; row < op.out.rows; ++row) {
    const int64_t first_key = row / queries * keys;
    for (int64_t head = 0; head < op.out.columns; head += dim) {
      const float* query = op.queries.row<float>(row) + head;
      for (int64_t key = 0; key < keys; ++key) {
        const float* seen = op.keys.row<float>(first_key + key) + head;
        double sum = 0;
        for (int64_t i = 0; i < dim; ++i) sum += double{query[i]} * seen[i];
        scores[key] = op.scale * sum;
      }
      const double largest = *std::max_element(scores.begin(), scores.end());
      double total = 0, sums[kMaxPatchHeadDim] = {};
      for (int64_t key = 0; key < keys; ++key) {
        const float* value = op.values.row<float>(first_key + key) + head;
        const double weight = std::exp(scores[key] - largest);
        total += weight;
        for (int64_t i = 0; i < dim; ++i) sums[i] += weight * value[i];
      }
      for (int64_t i = 0; i < dim; ++i) op.out.row<float>(row)[head + i] = static_cast<float>(sums[i] / total);
    }
  }
}

}  // namespace turbo::reference
