// Where a decoder gets its weights. Its layers ask for each one once, as they are built: the plan builds them over a
// store that only counts, and a rank over one that loads, so the two cannot disagree.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "turbo/ops/experts.h"
#include "turbo/ops/footprint.h"
#include "turbo/weights/slice.h"

namespace turbo {

// A matrix of the engine format, and what this rank keeps of it.
struct StoredMatrix {
  std::string name;  // without ".weight"
  MatrixShape shape;
  bool bias = false;
  std::string column_order;  // as in ProjectionSpec
  Cut cut;
  float bias_scale = 1;
  // Empty, or the column order of the matrix that reads this one's outputs. The cut then counts rows in that order.
  std::string row_order = "";
  // The cut counts inputs, which need not fill whole groups, and the rank picks out the columns that take them.
  bool picked = false;
  // It is never multiplied, and a step reads one row for each token, so it need not be on the device.
  bool looked_up = false;

  MatrixShape kept_shape() const {
    if (picked) return picked_shape(shape, cut.columns.count, !column_order.empty());
    return {cut.rows.count, cut.columns.count, shape.format};
  }
  // Whether the kept columns are not simply the rank's inputs, in order.
  bool reorders() const { return !column_order.empty() || kept_shape().columns != cut.columns.count; }
};

enum class Fusion { stacked, interleaved };

// Stored matrices of one format and one input, which the device holds as one.
struct FusedMatrix {
  std::vector<StoredMatrix> parts;
  Fusion fusion = Fusion::stacked;
  // If not 0, the parts are stored once for each expert, as `name`.0 and so on, and lie as MixExperts wants them.
  int experts = 0;

  MatrixShape shape() const {
    MatrixShape fused = parts.front().kept_shape();
    fused.rows = 0;
    for (const StoredMatrix& part : parts) fused.rows += part.cut.rows.count;
    if (experts > 0) fused.rows = experts * expert_stride(fused.rows);
    return fused;
  }
};

class WeightStore {
 public:
  virtual ~WeightStore() = default;

  virtual Matrix matrix(const FusedMatrix& fused) = 0;
  // [1, size] f32.
  virtual Buffer norm_weight(const std::string& name, int64_t size) = 0;
  // [rows, kept columns] f32: these ranges of a small table's columns, side by side.
  virtual Buffer columns_of(const std::string& name, int64_t rows, int64_t columns, const std::vector<Range>& kept) = 0;
  // [1, kept columns] i32, for GatherColumns on the rank's inputs.
  virtual Buffer column_order(const StoredMatrix& matrix) = 0;
  // [1, values.size()] f32.
  virtual Buffer constant(const std::string& name, const std::vector<float>& values) = 0;
};

// Adds up what the weights would take, and hands out empty buffers.
class WeightCounter : public WeightStore {
 public:
  explicit WeightCounter(const Footprint& footprint) : footprint_(footprint) {}

  int64_t bytes() const { return bytes_; }
  int64_t looked_up_bytes() const { return looked_up_bytes_; }  // a part of those
  // An estimate of the most that the loader holds on the host at once.
  int64_t loading_bytes() const { return loading_bytes_; }

  Matrix matrix(const FusedMatrix& fused) override {
    const int64_t bytes = footprint_.matrix_bytes(fused.shape());
    if (fused.parts.front().looked_up) looked_up_bytes_ += pooled_bytes(bytes);
    for (const StoredMatrix& part : fused.parts) loading_bytes_ = std::max(loading_bytes_, bytes_to_load(part.shape));
    return {fused.shape(), count(bytes)};
  }
  Buffer norm_weight(const std::string&, int64_t size) override { return count(size * sizeof(float)); }
  Buffer columns_of(const std::string&, int64_t rows, int64_t, const std::vector<Range>& kept) override {
    int64_t columns = 0;
    for (const Range& range : kept) columns += range.count;
    return count(rows * columns * sizeof(float));
  }
  Buffer column_order(const StoredMatrix& matrix) override {
    return count(matrix.kept_shape().columns * sizeof(int32_t));
  }
  Buffer constant(const std::string&, const std::vector<float>& values) override {
    return count(values.size() * sizeof(float));
  }

 private:
  // A quantised matrix is made from another layout, or from 16-bit weights.
  static int64_t bytes_to_load(const MatrixShape& shape) {
    const int64_t bits = shape.format.quantized() ? shape.format.bits + 16 : 8 * size_of(shape.format.dtype);
    return shape.rows * shape.columns * bits / 8;
  }

  Buffer count(int64_t bytes) {
    bytes_ += pooled_bytes(bytes);
    return {};
  }

  Footprint footprint_;
  int64_t bytes_ = 0, looked_up_bytes_ = 0, loading_bytes_ = 0;
};

}  // namespace turbo
