#include "turbo/models/projection.h"

namespace turbo {

ProjectionPart ProjectionPart::by_output(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns,
                                         Range outputs) {
  const MatrixShape shape{rows, columns, spec.format};
  return {{std::move(name), shape, spec.bias, Cut::of_rows(shape, outputs)}, spec.column_order, {0, columns}};
}

ProjectionPart ProjectionPart::by_input(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns,
                                        Range inputs, Shard shard) {
  const MatrixShape shape{rows, columns, spec.format};
  // A column order scatters a rank's inputs over all the groups, so it keeps them all, and feeds the others zeros.
  const Range kept = spec.column_order.empty() ? inputs : Range{0, columns};
  return {{std::move(name), shape, spec.bias, Cut::of_columns(shape, kept, shard)}, spec.column_order, inputs};
}

bool can_fuse(const ProjectionPart& first, const ProjectionPart& second) {
  return first.matrix.shape.format == second.matrix.shape.format && first.column_order == second.column_order;
}

Projection::Projection(Builder& builder, const std::vector<ProjectionPart>& parts, Fusion fusion) {
  FusedMatrix fused{{}, fusion};
  for (size_t index = 0; index < parts.size(); ++index) {
    fused.parts.push_back(parts[index].matrix);
    if (index + 1 < parts.size() && can_fuse(parts[index], parts[index + 1])) continue;
    add_product(builder, fused, parts[index]);
    fused.parts.clear();
  }
}

void Projection::add_product(Builder& builder, const FusedMatrix& fused, const ProjectionPart& part) {
  const MatrixShape shape = fused.shape();
  Product product{builder.weights.matrix(fused), {}};
  if (!part.column_order.empty()) {
    product.column_order = builder.weights.column_order(part.column_order, shape.columns, part.inputs);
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

}  // namespace turbo
