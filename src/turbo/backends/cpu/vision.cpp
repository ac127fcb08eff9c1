// A vision encoder's light ops, which treat each row by itself.
#include <algorithm>
#include <cmath>

#include "turbo/backends/cpu/launch.h"

namespace turbo::cpu {
namespace {

template <class Body>
void for_each_row(ThreadPool& pool, int64_t rows, const Body& body) {
  constexpr int kTaskRows = 16;
  pool.run(ceil_div(rows, kTaskRows), [&](int64_t task) {
    for (int row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, rows); ++row) body(row);
  });
}

// The mean of term(x[i]), for a width that is a multiple of 8.
template <class Term>
float mean_of(const float* x, int64_t width, const Term& term) {
  constexpr int kChains = 8;  // independent sums, which the compiler can vectorise
  double sums[kChains] = {}, total = 0;
  for (int64_t i = 0; i < width; i += kChains) {
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(x[i + chain]);
  }
  for (const double sum : sums) total += sum;
  return static_cast<float>(total / width);
}

// out = weight * r / sqrt(mean(r^2) + epsilon), for r = x - centre.
void normalize(const float* x, float centre, const Tensor& weight, float epsilon, float* out) {
  const float squares =
      mean_of(x, weight.columns, [centre](double value) { return (value - centre) * (value - centre); });
  const float scale = 1 / std::sqrt(squares + epsilon);
  const float* weights = weight.as<float>();
  for (int64_t i = 0; i < weight.columns; ++i) out[i] = weights[i] * ((x[i] - centre) * scale);
}

void cut_patch(const CutPatches& op, PatchGrid::Place place, float* values) {
  const int patch = op.patch;
  for (int colour = 0; colour < kColours; ++colour) {
    for (int y = 0; y < patch; ++y) {
      const uint8_t* line = op.pixels.row<uint8_t>((place.tile * op.grid.height + place.y) * patch + y);
      for (int x = place.x * patch; x < (place.x + 1) * patch; ++x) {
        *values++ = line[x * kColours + colour] * op.gain[colour] + op.offset[colour];
      }
    }
  }
}

void stretch_positions(const CutPatches& op, PatchGrid::Place place, float* out) {
  const Between down(place.y, op.grid.height, op.side), across(place.x, op.grid.width, op.side);
  const auto corner = [&op](int y, int x) { return op.positions.row<float>(y * op.side + x); };
  const float *a = corner(down.low, across.low), *b = corner(down.low, across.high);
  const float *c = corner(down.high, across.low), *d = corner(down.high, across.high);
  for (int64_t i = 0; i < op.residual.columns; ++i) {
    out[i] = down.mix(across.mix(a[i], b[i]), across.mix(c[i], d[i]));
  }
}

}  // namespace

void launch(const Resources& cpu, const CutPatches& op) {
  for_each_row(cpu.pool, op.patches.rows, [&](int row) {
    const PatchGrid::Place place = op.grid.place(op.first_row + row);
    std::fill_n(op.patches.row<float>(row), op.patches.columns, 0.f);
    if (place.y < 0) {
      std::copy_n(op.class_token.as<float>(), op.residual.columns, op.residual.row<float>(row));
    } else {
      cut_patch(op, place, op.patches.row<float>(row));
      stretch_positions(op, place, op.residual.row<float>(row));
    }
  });
}

void launch(const Resources& cpu, const AddAndNorm& op) {
  const int64_t width = op.x.columns;
  const float *gains = op.gains.as<float>(), *bias = op.bias.as<float>();
  for_each_row(cpu.pool, op.x.rows, [&, factor = op.factor](int row) {
    float *residual = op.residual.row<float>(row), *x = op.x.row<float>(row);
    for (int64_t i = 0; gains && i < width; ++i) x[i] *= gains[i];
    for (int64_t i = 0; i < width; ++i) residual[i] += factor * x[i];
    const float centre = bias ? mean_of(residual, width, [](double value) { return value; }) : 0;
    normalize(residual, centre, op.weight, op.epsilon, x);
    for (int64_t i = 0; bias && i < width; ++i) x[i] += bias[i];
  });
}

void launch(const Resources& cpu, const PatchRope& op) {
  const int64_t quarter = op.frequencies.columns, pairs = 2 * quarter;
  for_each_row(cpu.pool, op.queries.rows, [&](int row) {
    float *queries = op.queries.row<float>(row), *keys = op.keys.row<float>(row);
    if (op.q_norm) {
      normalize(queries, 0, op.q_norm, op.epsilon, queries);
      normalize(keys, 0, op.k_norm, op.epsilon, keys);
    }
    if (!op.frequencies) return;
    const PatchGrid::Place place = op.grid.place(op.first_row + row);
    float cos[kMaxPatchHeadDim / 2], sin[kMaxPatchHeadDim / 2];
    for (int64_t i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(i < quarter ? place.y : place.x) * op.frequencies.as<float>()[i % quarter];
      cos[i] = std::cos(angle);
      sin[i] = std::sin(angle);
    }
    for (float* heads : {queries, keys}) {
      for (float* head = heads; head < heads + op.queries.columns; head += 2 * pairs) {
        for (int64_t i = 0; i < pairs; ++i) {
          const float a = head[i], b = head[i + pairs];
          head[i] = a * cos[i] - b * sin[i];
          head[i + pairs] = b * cos[i] + a * sin[i];
        }
      }
    }
  });
}

}  // namespace turbo::cpu
