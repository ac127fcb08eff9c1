#pragma once

#include <string>
#include <vector>

#include "turbo/check/random.h"
#include "turbo/ops/backend.h"

namespace turbo::check {

// How the rows reach `write_rows`. The host views are always strided.
enum class Parts {
  whole,
  stacked,      // three runs of rows, as q, k and v come, with the last written first
  interleaved,  // the odd rows and then the even ones, as up and gate come
};

struct MatrixCase {
  MatrixShape shape;
  bool bias = false;
  Parts parts = Parts::whole;
  // Every third row has weights or scales near 1e6 (or fp16's largest), and every third near 1e-7.
  bool extreme = false;
};

std::string name_of(const MatrixCase& spec);

// A random matrix on the host, whose product with inputs of deviation 1 has about that deviation too.
class RandomMatrix {
 public:
  RandomMatrix(const MatrixCase& spec, Random& random);

  OpLimits limits(int64_t tokens) const;
  Matrix load(Backend& backend) const;

  // [rows, columns], as the reference reads them.
  const std::vector<float>& weights() const { return weights_; }
  const std::vector<float>& bias() const { return bias_; }  // [rows], zeros if there is none
  // The relative error with which a back end that computes in `act` may hold a weight.
  double weight_error(DType act) const;

 private:
  // A table in which each row is followed by some poison.
  struct Table {
    Table() = default;
    Table(DType of, int64_t rows, int64_t width);
    // Rows first, first + step, and so on. Absent if the table is.
    Tensor view(int64_t first, int64_t count, int64_t step) const;
    uint8_t* row(int64_t index) { return view(index, 1, 1).as<uint8_t>(); }

    DType dtype = DType::u8;
    int64_t columns = 0;
    std::vector<uint8_t> bytes;
  };

  void draw_row(int64_t row, Random& random);
  void write(Backend& backend, Matrix& matrix, int64_t first, int64_t count, int64_t step) const;

  MatrixCase spec_;
  Table weight_table_, scale_table_, zero_table_, bias_table_;
  std::vector<float> weights_, bias_;
};

}  // namespace turbo::check
