#pragma once

#include <cstdint>
#include <iosfwd>

#include "turbo/core/dtype.h"

namespace turbo {

// Names the allocation that a view was cut from. Serials are never reused, so a stale view stays recognisable.
struct BufferId {
  const void* allocator = nullptr;  // null for plain host memory
  uint64_t serial = 0;
};

// A view of a row-major table. It owns nothing, and a default one stands for an absent argument.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // elements from one row to the next
  BufferId buffer;

  // Plain host memory, which ops do not take: it can only be uploaded, downloaded into, or packed.
  static Tensor host(const void* data, DType dtype, int64_t rows, int64_t columns);

  explicit operator bool() const { return data != nullptr; }
  bool contiguous() const { return stride == columns || rows <= 1; }
  int64_t size() const { return rows * columns; }
  // From the first element to the end of the last.
  int64_t bytes() const { return size() == 0 ? 0 : ((rows - 1) * stride + columns) * size_of(dtype); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + index * stride * size_of(dtype));
  }

  // These throw rather than leave the view.
  Tensor slice_rows(int64_t first, int64_t count) const;
  Tensor slice_columns(int64_t first, int64_t count) const;
  Tensor first_rows(int64_t count) const { return slice_rows(0, count); }
  // The leading bytes of a contiguous view, as another table.
  Tensor view(DType as_dtype, int64_t as_rows, int64_t as_columns) const;
};

// Prints "[1536, 64] int32".
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

// A table of structs with 4-byte fields is an int32 tensor with a row for each struct, and this many columns.
template <class Record>
inline constexpr int64_t kRecordColumns = sizeof(Record) / sizeof(int32_t);

}  // namespace turbo
