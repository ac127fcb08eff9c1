#pragma once

#include <string>
#include <vector>

#include "turbo/models/sublayer.h"

namespace turbo {

// The rank has the whole input, and computes `outputs` of the rows.
StoredMatrix by_output(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns, Range outputs);

bool can_fuse(const StoredMatrix& first, const StoredMatrix& second);

// The products of one input with some matrices, side by side. Neighbours that are stored alike become one product.
class Projection {
 public:
  // Parts to be interleaved must be able to fuse.
  Projection(Builder& builder, const std::vector<StoredMatrix>& parts, Fusion fusion = Fusion::stacked);

  // As Linear.
  void run(const Pass& pass, const Tensor& x, Epilogue epilogue, const Tensor& out, float input_scale = 1,
           float output_scale = 1) const;

  const Matrix& first_matrix() const { return products_.front().matrix; }

 private:
  struct Product {
    Matrix matrix;
    Buffer column_order;  // empty if the columns are in the input's order
  };

  void add_product(Builder& builder, const FusedMatrix& fused);

  std::vector<Product> products_;
};

// The projection that ends a sublayer. A rank has some of its inputs, and computes their term of every output.
class OutputProjection {
 public:
  // `columns` inputs, of which the rank has `inputs`. The ranks agree on `picked`: see StoredMatrix.
  OutputProjection(Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns, Range inputs,
                   bool picked);

  // residual += the sum of all ranks' terms.
  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass, float input_scale = 1) const;

 private:
  bool alone_;
  Projection term_;
};

// That of a mixer, where the rank's `inputs` are its heads.
OutputProjection heads_output(Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns,
                              Range inputs);

}  // namespace turbo
