#include "turbo/check/linear.h"

#include <algorithm>

#include "turbo/check/compare.h"
#include "turbo/check/inputs.h"

namespace turbo::check {
namespace {

Epilogue epilogue_of(Output output) {
  switch (output) {
    case Output::add: return Epilogue::add;
    case Output::swiglu: return Epilogue::swiglu;
    case Output::swiglu_onto: return Epilogue::swiglu_onto;
    case Output::gelu: return Epilogue::gelu;
    case Output::gelu_tanh: return Epilogue::gelu_tanh;
    default: return Epilogue::store;
  }
}

DType dtype_of(Output output, DType act) {
  return output == Output::logits || output == Output::add ? DType::f32 : act;
}

}  // namespace

double swiglu_error(double gate, double gate_error, double up, double up_error) {
  constexpr double kSteepestSilu = 1.1;
  const double silu = std::abs(gate / (1 + std::exp(-gate)));
  const double silu_error = kSteepestSilu * gate_error + silu * (16 + 4 * std::abs(gate)) * kUnitF32 + 1e-30;
  return silu_error * (std::abs(up) + up_error) + silu * up_error;
}

std::string name_of(const LinearCase& spec) {
  constexpr const char* kOutputs[] = {"store", "logits", "add", "swiglu", "swiglu_onto", "gelu", "gelu_tanh"};
  return concat("t", spec.tokens, "_", name_of(spec.matrix), "_", kOutputs[static_cast<int>(spec.output)],
                spec.input_scale != 1 || spec.output_scale != 1 ? "_scaled" : "");
}

LinearCheck::LinearCheck(const LinearCase& spec, Random random)
    : spec_(spec),
      matrix_(spec.matrix, random),
      width_(spec.matrix.shape.rows / (spec.output == Output::swiglu ? 2 : 1)),
      margin_(spec.output == Output::logits ? 0 : 8),
      stride_(spec.output == Output::logits ? width_ : round_up(width_, 8) + 2 * margin_),
      x_(rounded(random.values(spec.tokens * spec.matrix.shape.columns))),
      before_(rounded(random.values(spec.tokens * stride_, 2))) {
  const bool reads_output = spec.output == Output::add || spec.output == Output::swiglu_onto;
  for (int64_t token = 0; token < spec.tokens; ++token) {
    if (!reads_output) std::fill_n(&before_[token * stride_ + margin_], width_, NAN);
  }
  solve();
}

void LinearCheck::solve() {
  products_.clear();
  for (int64_t token = 0; token < spec_.tokens; ++token) {
    for (int64_t row = 0; row < spec_.matrix.shape.rows; ++row) products_.push_back(product(token, row));
  }
  expected_ = compute(*open_reference(limits()));
}

LinearCheck LinearCheck::as_rounded_by(const Backend& backend) const {
  LinearCheck alike = *this;
  alike.x_ = rounded_inputs(x_, backend.input_rounding(spec_.matrix.shape.format));
  if (alike.x_ != x_) alike.solve();
  return alike;
}

LinearCheck::Product LinearCheck::product(int64_t token, int64_t row) const {
  const int64_t columns = spec_.matrix.shape.columns;
  const float *weights = &matrix_.weights()[row * columns], *x = &x_[token * columns];
  double sum = 0, squares = 0;
  for (int64_t column = 0; column < columns; ++column) {
    const double term = double{weights[column]} * x[column];
    sum += term;
    squares += term * term;
  }
  return {spec_.input_scale * sum + matrix_.bias()[row], spec_.input_scale * std::sqrt(squares)};
}

Tensor LinearCheck::output_table(Rig& rig) const {
  return rig.floats("out", dtype_of(spec_.output, rig.act()), spec_.tokens, before_);
}

Linear LinearCheck::op_on(Rig& rig, const Matrix& matrix, const Tensor& table) const {
  const Tensor x = rig.floats("x", rig.act(), spec_.tokens, x_), out = table.slice_columns(margin_, width_);
  return {x, &matrix, epilogue_of(spec_.output), out, spec_.input_scale, spec_.output_scale};
}

std::vector<float> LinearCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const Matrix matrix = matrix_.load(backend);
  const Tensor table = output_table(rig);
  rig.run(op_on(rig, matrix, table));
  return rig.read_floats(table);
}

double LinearCheck::product_error(int64_t token, int64_t row, DType act) const {
  const Product& exact = products_[token * spec_.matrix.shape.rows + row];
  // The terms have random signs, so the weights' errors add in squares; 4 of their bounds is some 10 deviations.
  const double weights = 4 * matrix_.weight_error(act) * exact.norm;
  // Tensor cores truncate, so each addition may lose a whole last place of a partial sum, which is about the norm.
  const double sums = (spec_.matrix.shape.columns + 32) * 2 * kUnitF32 * exact.norm;
  return weights + sums + 2 * kUnitF32 * (std::abs(exact.y) + std::abs(matrix_.bias()[row]));
}

double LinearCheck::tolerance(int64_t token, int64_t column, DType act) const {
  const int64_t i = column - margin_;
  if (i < 0 || i >= width_) return 0;
  const Product* products = &products_[token * spec_.matrix.shape.rows];
  const double rounding = rounding_error(expected_[token * stride_ + column], dtype_of(spec_.output, act));
  if (spec_.output == Output::swiglu) {
    return rounding + spec_.output_scale * swiglu_error(products[2 * i].y, product_error(token, 2 * i, act),
                                                        products[2 * i + 1].y, product_error(token, 2 * i + 1, act));
  }
  const double error = product_error(token, i, act);
  if (spec_.output == Output::gelu || spec_.output == Output::gelu_tanh) {
    // An fp32 erf, tanh or sigmoid is good to a few last places of 1, and y multiplies it.
    constexpr double kSteepestGelu = 1.13;
    return rounding + spec_.output_scale * (kSteepestGelu * error + 8 * kUnitF32 * std::abs(products[i].y));
  }
  if (spec_.output != Output::swiglu_onto) return rounding + error;
  return rounding + spec_.output_scale * swiglu_error(before_[token * stride_ + column], 0, products[i].y, error);
}

double LinearCheck::compare_table(const std::vector<float>& found, DType act) const {
  return compare(concat("out, which starts at column ", margin_), found, expected_, stride_,
                 [&](int64_t token, int64_t column) { return tolerance(token, column, act); });
}

double LinearCheck::run(Backend& backend) const {
  return as_rounded_by(backend).compare_table(compute(backend), backend.footprint().activation);
}

double LinearCheck::run_every_variant(Backend& backend) const {
  Rig rig(backend);
  const Matrix matrix = matrix_.load(backend);
  const Tensor table = output_table(rig);
  const Linear op = op_on(rig, matrix, table);
  const std::vector<uint8_t> before = rig.read<uint8_t>(table);
  const LinearCheck alike = as_rounded_by(backend);
  return rig.run_every_variant(op, [&] {
    const std::vector<float> found = rig.read_floats(table);
    rig.write(table, before);
    return alike.compare_table(found, rig.act());
  });
}

EmbedCheck::EmbedCheck(const MatrixCase& spec, Random random)
    : matrix_(spec, random), ids_(random.permutation(spec.shape.rows)) {
  ids_.push_back(ids_.front());
}

double EmbedCheck::run(Backend& backend) const {
  Rig rig(backend);
  const Matrix matrix = matrix_.load(backend);
  const int64_t columns = matrix.shape.columns;
  const Embed op{&matrix, rig.records("ids", ids_), rig.blank("out", DType::f32, ids_.size(), columns)};
  rig.run(op);

  std::vector<float> expected, largest(ids_.size());
  for (size_t token = 0; token < ids_.size(); ++token) {
    for (int64_t column = 0; column < columns; ++column) {
      expected.push_back(matrix_.weights()[ids_[token] * columns + column]);
      largest[token] = std::max(largest[token], std::abs(expected.back()));
    }
  }
  // A row that is scaled into fp16's range may leave its smallest weights among the subnormals.
  const double relative = matrix_.weight_error(rig.act()), subnormal = rig.act() == DType::f16 ? 0x1p-24 : 0;
  return compare("out", rig.read_floats(op.out), expected, columns, [&](int64_t token, int64_t column) {
    const double value = expected[token * columns + column];
    return relative * std::abs(value) + subnormal * largest[token] + rounding_error(value, DType::f32);
  });
}

}  // namespace turbo::check
