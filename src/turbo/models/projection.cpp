#include "turbo/models/projection.h"

namespace turbo {

StoredMatrix by_input(const Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns,
                      Range inputs, bool picked) {
  const MatrixShape shape{builder.model.hidden, columns, spec.format};
  StoredMatrix matrix{std::move(name), shape, spec.bias, spec.column_order,
                      Cut::of_columns(shape, inputs, builder.shard)};
  matrix.bias_scale = builder.shard.count == 1 ? 1 : kTermScale;
  matrix.picked = picked;
  return matrix;
}

StoredMatrix by_output(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns, Range outputs) {
  const MatrixShape shape{rows, columns, spec.format};
  return {std::move(name), shape, spec.bias, spec.column_order, Cut::of_rows(shape, outputs)};
}

bool can_fuse(const StoredMatrix& first, const StoredMatrix& second) {
  return first.shape.format == second.shape.format && first.column_order == second.column_order;
}

Projection::Projection(Builder& builder, const std::vector<StoredMatrix>& parts, Fusion fusion) {
  FusedMatrix fused{{}, fusion};
  for (size_t index = 0; index < parts.size(); ++index) {
    fused.parts.push_back(parts[index]);
    if (index + 1 < parts.size() && can_fuse(parts[index], parts[index + 1])) continue;
    add_product(builder, fused);
    fused.parts.clear();
  }
}

void Projection::add_product(Builder& builder, const FusedMatrix& fused) {
  const MatrixShape shape = fused.shape();
  Product product{builder.weights.matrix(fused), {}};
  if (fused.parts.front().reorders()) {
    product.column_order = builder.weights.column_order(fused.parts.front());
    raise_to(builder.needs.gathered_width, shape.columns);
  }
  raise_to(builder.needs.limits.matrix_columns, shape.columns);
  if (shape.format.quantized()) raise_to(builder.needs.limits.quantized_elements, shape.rows * shape.columns);
  products_.push_back(std::move(product));
}

void Projection::run(const Pass& pass, const Tensor& x, Epilogue epilogue, const Tensor& out, float input_scale,
                     float output_scale) const {
  int64_t first_output = 0;
  for (const auto& [matrix, column_order] : products_) {
    Tensor input = x;
    if (*column_order) {
      input = table_in(pass.activations.gathered, x.rows, matrix.shape.columns);
      pass.run(GatherColumns{x, *column_order, input});
    }
    const int64_t outputs = epilogue == Epilogue::swiglu ? matrix.shape.rows / 2 : matrix.shape.rows;
    pass.run(Linear{input, &matrix, epilogue, out.slice_columns(first_output, outputs), input_scale, output_scale});
    first_output += outputs;
  }
}

OutputProjection::OutputProjection(Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns,
                                   Range inputs, bool picked)
    : alone_(builder.shard.count == 1),
      term_(builder, {by_input(builder, std::move(name), spec, columns, inputs, picked)}) {}

void OutputProjection::add_to(const Tensor& residual, const Tensor& x, const Pass& pass, float input_scale) const {
  add_terms(residual, pass, alone_, [&](Epilogue epilogue, const Tensor& out, float scale) {
    term_.run(pass, x, epilogue, out, input_scale * scale);
  });
}

OutputProjection heads_output(Builder& builder, std::string name, const ProjectionSpec& spec, int64_t columns,
                              Range inputs) {
  // Act-order scatters a rank's heads over all the groups. Without it, they may still end inside one.
  const bool picked =
      builder.shard.count > 1 && (!spec.column_order.empty() || inputs.count % column_unit(spec.format) != 0);
  return {builder, std::move(name), spec, columns, inputs, picked};
}

}  // namespace turbo
