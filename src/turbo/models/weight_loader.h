#pragma once

#include "turbo/models/weight_store.h"
#include "turbo/ops/backend.h"
#include "turbo/weights/source.h"

namespace turbo {

// Puts weights on a prepared back end, holding one stored matrix in host memory at a time.
// Every rank of a model reads the same tensors in the same order. A tensor that is not what the spec says is a
// ModelError.
class WeightLoader : public WeightStore {
 public:
  // `looked_up` is where the matrices go that are only looked up.
  WeightLoader(Backend& backend, WeightSource& source, Memory looked_up = Memory::device)
      : backend_(backend), source_(source), looked_up_(looked_up) {}

  Matrix matrix(const FusedMatrix& fused) override;
  Buffer norm_weight(const std::string& name, int64_t size) override;
  Buffer columns_of(const std::string& name, int64_t rows, int64_t columns, const std::vector<Range>& kept) override;
  Buffer column_order(const StoredMatrix& matrix) override;
  Buffer constant(const std::string& name, const std::vector<float>& values) override;

 private:
  HostTensor read(const std::string& name, DType dtype, int64_t rows, int64_t columns);
  std::vector<float> read_floats(const std::string& name, int64_t columns, int64_t rows = 1);
  // With no name, the columns' own order.
  std::vector<int32_t> read_order(const std::string& name, int64_t size);
  // What a rank keeps. It may be a view of `whole`.
  PickedMatrix kept_of(const HostMatrix& whole, const StoredMatrix& part);
  void write(Matrix& matrix, const StoredMatrix& part, int64_t first_row, int64_t row_step);
  Buffer upload(const std::string& name, const Tensor& values);

  Backend& backend_;
  WeightSource& source_;
  Memory looked_up_;
};

}  // namespace turbo
