#pragma once

#include "turbo/check/matrix.h"
#include "turbo/check/rig.h"

namespace turbo::check {

enum class Output {
  store,
  logits,  // Epilogue::store into fp32 rows that follow one another, whatever their width
  add,
  swiglu,
  swiglu_onto,
  gelu,
  gelu_tanh,
};

struct LinearCase {
  int tokens = 1;
  MatrixCase matrix;
  Output output = Output::store;
  float input_scale = 1;
  float output_scale = 1;
};

std::string name_of(const LinearCase& spec);
std::vector<LinearCase> linear_cases();
// Between them, these have every kernel of every format among their variants.
std::vector<LinearCase> variant_cases();

// The error in silu(gate) * up, from those in its arguments and from an fp32 exponential.
double swiglu_error(double gate, double gate_error, double up, double up_error);

// Except for logits, the output is some columns of a wider table, whose other columns must not change.
class LinearCheck {
 public:
  explicit LinearCheck(const LinearCase& spec) : LinearCheck(spec, Random(name_of(spec))) {}

  OpLimits limits() const { return matrix_.limits(spec_.tokens); }
  double run(Backend& backend) const;
  // A tuner may pick any kernel that could serve the product. A failure names each that is wrong.
  double run_every_variant(Backend& backend) const;

 private:
  // The sum of one row's terms with its bias, and the root of the sum of their squares.
  struct Product {
    double y;
    double norm;
  };

  LinearCheck(const LinearCase& spec, Random random);
  void solve();
  // This case with its inputs as the back end rounds them, which keeps the tolerance that of fp32 sums.
  LinearCheck as_rounded_by(const Backend& backend) const;
  Product product(int64_t token, int64_t row) const;
  Tensor output_table(Rig& rig) const;
  Linear op_on(Rig& rig, const Matrix& matrix, const Tensor& table) const;
  std::vector<float> compute(Backend& backend) const;
  double compare_table(const std::vector<float>& found, DType act) const;
  double product_error(int64_t token, int64_t row, DType act) const;
  double tolerance(int64_t token, int64_t column, DType act) const;

  LinearCase spec_;
  RandomMatrix matrix_;
  int64_t width_, margin_, stride_;  // of the output, which starts at column `margin_`
  std::vector<float> x_, before_, expected_;
  std::vector<Product> products_;  // [tokens, rows]
};

std::vector<MatrixCase> embed_cases();

// Looks up every row, so it also shows a fault in packing.
class EmbedCheck {
 public:
  explicit EmbedCheck(const MatrixCase& spec) : EmbedCheck(spec, Random(name_of(spec))) {}

  OpLimits limits() const { return matrix_.limits(ids_.size()); }
  double run(Backend& backend) const;

 private:
  EmbedCheck(const MatrixCase& spec, Random random);

  RandomMatrix matrix_;
  std::vector<int32_t> ids_;
};

}  // namespace turbo::check
