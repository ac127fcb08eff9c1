// Where a decoder gets its weights. Its layers ask for each one once, as they are built: the plan builds them over a
// store that only counts, and a rank over one that loads, so the two cannot disagree.
#pragma once

#include <string>
#include <vector>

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

  MatrixShape shape() const {
    MatrixShape fused = parts.front().kept_shape();
    fused.rows = 0;
    for (const StoredMatrix& part : parts) fused.rows += part.cut.rows.count;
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

  Matrix matrix(const FusedMatrix& fused) override {
    return {fused.shape(), count(footprint_.matrix_bytes(fused.shape()))};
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
  Buffer count(int64_t bytes) {
    bytes_ += pooled_bytes(bytes);
    return {};
  }

  Footprint footprint_;
  int64_t bytes_ = 0;
};

}  // namespace turbo
