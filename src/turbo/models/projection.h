#pragma once

#include <string>
#include <vector>

#include "turbo/models/sublayer.h"

namespace turbo {

// A stored matrix, with the input that it takes on this rank.
struct ProjectionPart {
  StoredMatrix matrix;
  std::string column_order;
  Range inputs;

  // The rank has the whole input, and computes `outputs` of the rows.
  static ProjectionPart by_output(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns,
                                  Range outputs);
  // The rank has `inputs` of the columns, and computes their term of every row.
  static ProjectionPart by_input(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns,
                                 Range inputs, Shard shard);
};

bool can_fuse(const ProjectionPart& first, const ProjectionPart& second);

// The products of one input with some matrices, side by side. Neighbours that are stored alike become one product.
class Projection {
 public:
  // Parts to be interleaved must be able to fuse.
  Projection(Builder& builder, const std::vector<ProjectionPart>& parts, Fusion fusion = Fusion::stacked);

  // As Linear.
  void run(const Pass& pass, const Tensor& x, Epilogue epilogue, const Tensor& out, float input_scale = 1,
           float output_scale = 1) const;

  const Matrix& first_matrix() const { return products_.front().matrix; }

 private:
  struct Product {
    Matrix matrix;
    Buffer column_order;  // empty if the columns are in the input's order
  };

  void add_product(Builder& builder, const FusedMatrix& fused, const ProjectionPart& part);

  std::vector<Product> products_;
};

}  // namespace turbo
