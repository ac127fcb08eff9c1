#pragma once

#include <string>
#include <vector>

#include "turbo/models/sublayer.h"

namespace turbo {

// The rank has the whole input, and computes `outputs` of the rows.
StoredMatrix by_output(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns, Range outputs);

// The rank has `inputs` of the columns, and computes their term of the residual. For `picked`, see StoredMatrix.
StoredMatrix by_input(const Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns,
                      Range inputs, bool picked);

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

// Terms travel in fp16, and some models' outputs pass its 65,504. Scaled by this, each term and each sum of terms may
// reach 8 million, and the smallest are still kept to within 4e-6.
inline constexpr float kTermScale = 0x1p-7f;

// residual += the sum of all ranks' terms. compute(epilogue, out, scale) adds or stores this rank's, times `scale`.
template <class Compute>
void add_terms(const Tensor& residual, const Pass& pass, bool alone, const Compute& compute) {
  if (alone) return compute(Epilogue::add, residual, 1.f);
  const Tensor term = pass.activations.normed.first_rows(residual.rows);
  compute(Epilogue::store, term, kTermScale);
  pass.all_reduce(term);
  pass.run(Scale{term, 1 / kTermScale, true, residual});
}

// The projection that ends a sublayer. A rank has some of its inputs, and computes their term of every output.
class OutputProjection {
 public:
  // `columns` inputs, of which the rank has `inputs`. The ranks agree on `picked`: see StoredMatrix.
  OutputProjection(Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns, Range inputs,
                   bool picked);

  // residual += the sum of all ranks' terms.
  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass, float input_scale = 1) const;

  const Projection& term() const { return term_; }

 private:
  bool alone_;
  Projection term_;
};

// That of a mixer, where the rank's `inputs` are its heads.
OutputProjection heads_output(Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns,
                              Range inputs);

}  // namespace turbo
