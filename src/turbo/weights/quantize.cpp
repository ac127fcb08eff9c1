#include "turbo/weights/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "turbo/core/error.h"

namespace turbo {
namespace {

constexpr int kMaxGroup = 128;
constexpr int kLanes = 8;             // independent partial results, so that reductions vectorise
constexpr float kLeastStep = 1e-30f;  // its inverse is finite

// The values (0 - zero) * step to (top - zero) * step.
struct Grid {
  float step;
  int zero;
  int top;
};

struct Range {
  float low, high;  // with 0 between them
};

Range range_of(const float* values, int count) {
  float low[kLanes] = {}, high[kLanes] = {};
  for (int i = 0; i < count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      low[lane] = std::min(low[lane], values[i + lane]);
      high[lane] = std::max(high[lane], values[i + lane]);
    }
  }
  return {*std::min_element(low, low + kLanes), *std::max_element(high, high + kLanes)};
}

void round_to_grid(const float* values, int count, Grid grid, int* integers) {
  const float inverse = std::abs(grid.step) < kLeastStep ? 0 : 1 / grid.step,
              offset = static_cast<float>(grid.zero) + 0.5f;
  for (int i = 0; i < count; ++i) {
    integers[i] = std::min(std::max(static_cast<int>(values[i] * inverse + offset), 0), grid.top);
  }
}

Grid symmetric_grid(Range range, int top) {
  return {std::max(-range.low, range.high) / static_cast<float>(top / 2), top / 2 + 1, top};
}

using Candidates = std::array<Grid, 6>;

// Grids that span a little more and a little less than the range.
Candidates spanning_grids(Range range, int top) {
  const float step = range.high / static_cast<float>(top) - range.low / static_cast<float>(top);
  const auto stretched = [&](float stretch) {
    const float middle = (range.low / 2 + range.high / 2) / (step * stretch);
    return Grid{step * stretch, std::clamp(static_cast<int>(static_cast<float>(top + 1) / 2 - middle), 0, top), top};
  };
  return {stretched(1), stretched(1.04f), stretched(0.97f), stretched(0.94f), stretched(0.91f), stretched(0.87f)};
}

// Four bits reach 8 steps on one side and 7 on the other, so a step's sign mostly gives the 8 to the largest value.
Candidates centred_grids(Range range) {
  const float peak = -range.low > range.high ? range.low : range.high;
  const auto at = [peak](float level) { return Grid{peak / level, 8, 15}; };
  return {at(-8), at(-8.4f), at(-7.6f), at(-8.8f), at(-7.2f), at(7.2f)};
}

// Refits each grid's step by least squares, and takes the closest. Large weights count for more: that leaves a larger
// plain error, and moves a model's predictions less.
Grid best_grid(const float* values, const float* emphasis, int count, const Candidates& candidates) {
  float importance[kMaxGroup], magnitudes[kLanes] = {};
  for (int i = 0; i < count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) magnitudes[lane] += std::abs(values[i + lane]);
  }
  const float inverse_mean = static_cast<float>(count) / std::accumulate(magnitudes, magnitudes + kLanes, 0.0f);
  for (int i = 0; i < count; ++i) importance[i] = 2 + std::abs(values[i]) * inverse_mean;
  for (int i = 0; emphasis && i < count; ++i) importance[i] *= emphasis[i];

  Grid best = candidates[0];
  double best_gain = 0;
  for (const Grid& grid : candidates) {
    int integers[kMaxGroup];
    round_to_grid(values, count, grid, integers);
    float products[kLanes] = {}, squares[kLanes] = {};
    for (int i = 0; i < count; i += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto level = static_cast<float>(integers[i + lane] - grid.zero);
        products[lane] += importance[i + lane] * level * values[i + lane];
        squares[lane] += importance[i + lane] * level * level;
      }
    }
    const double product = std::accumulate(products, products + kLanes, 0.0f);
    const double fitted = product / std::accumulate(squares, squares + kLanes, 0.0f);
    const double gain = fitted * product;  // the sum of the values' squares, less the squared error
    if (std::isfinite(gain) && gain > best_gain) {
      best_gain = gain;
      best = {static_cast<float>(fitted), grid.zero, grid.top};
    }
  }
  return best;
}

Grid choose_grid(const float* values, const float* emphasis, const MatrixFormat& format) {
  const int top = (1 << format.bits) - 1;
  const Range range = range_of(values, format.group);
  const Grid symmetric = symmetric_grid(range, top);
  if (symmetric.step < kLeastStep || (format.bits == 8 && !format.zeros)) return symmetric;
  return best_grid(values, emphasis, format.group, format.zeros ? spanning_grids(range, top) : centred_grids(range));
}

void validate(const Tensor& dense, const HostMatrix& target, const Tensor& emphasis) {
  const MatrixFormat& format = target.shape.format;
  require((format.bits == 4 || format.bits == 8) && (format.group == 32 || format.group == 64 || format.group == 128) &&
              dense.columns % format.group == 0,
          "quantize: cannot make ", format.bits, "-bit groups of ", format.group, " from ", dense);
  const auto expect = [&](const char* name, const Tensor& part, DType dtype, int64_t columns) {
    require(part.dtype == dtype && part.rows == dense.rows && part.columns == columns, "quantize: ", name,
            ": expected [", dense.rows, ", ", columns, "] ", dtype, ", found ", part);
  };
  expect("weight", target.weight, DType::u8, dense.columns * format.bits / 8);
  expect("scales", target.scales, format.dtype, dense.columns / format.group);
  if (format.zeros) expect("zeros", target.zeros, DType::u8, dense.columns / format.group);
  require(!emphasis || (emphasis.dtype == DType::f32 && emphasis.rows == 1 && emphasis.columns == dense.columns),
          "quantize: emphasis: expected [1, ", dense.columns, "] float32, found ", emphasis);
}

}  // namespace

void quantize(const Tensor& dense, const HostMatrix& target, const Tensor& emphasis) {
  validate(dense, target, emphasis);
  const MatrixFormat format = target.shape.format;
  const int count = format.group;
  for (int64_t r = 0; r < dense.rows; ++r) {
    for (int64_t group = 0; group < dense.columns / count; ++group) {
      float values[kMaxGroup];
      widen(dense.row<char>(r) + group * count * size_of(dense.dtype), dense.dtype, values, count);
      Grid grid = choose_grid(values, emphasis ? emphasis.as<float>() + group * count : nullptr, format);

      // The integers are chosen for the step as it is stored.
      char* scale = target.scales.row<char>(r) + group * size_of(format.dtype);
      narrow(&grid.step, scale, format.dtype, 1);
      widen(scale, format.dtype, &grid.step, 1);
      require<ModelError>(std::isfinite(grid.step), "its weights are too large for ", format.dtype, " scales");
      if (format.zeros) target.zeros.row<uint8_t>(r)[group] = static_cast<uint8_t>(grid.zero);

      int integers[kMaxGroup];
      round_to_grid(values, count, grid, integers);
      uint8_t* bytes = target.weight.row<uint8_t>(r) + group * count * format.bits / 8;
      if (format.bits == 8) {
        std::copy_n(integers, count, bytes);
      } else {
        for (int i = 0; i < count / 2; ++i) bytes[i] = static_cast<uint8_t>(integers[2 * i] | integers[2 * i + 1] << 4);
      }
    }
  }
}

}  // namespace turbo
