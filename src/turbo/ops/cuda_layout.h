// Where things lie on a CUDA device. The plan and the kernels both read this.
#pragma once

#include "turbo/core/math.h"
#include "turbo/ops/matrix.h"

namespace turbo {

// First a float (scale, bias) for each row, then the weights of each tile of 32 rows. Padding is zero.
// Dense weights are fp16 and row-major. Quantised ones are a record for each 128 columns: the integers in the order
// that a warp's lanes load them, then an fp16 (scale, -1024 - zero) for each group and row. For FP8 those
// are (256 * scale, 0).
struct CudaMatrixLayout {
  static constexpr int kTileRows = 32, kRecordColumns = 128;

  // All 8-bit weights share the kernels for groups of 32, which read a larger group's terms once for each 32 columns.
  static constexpr int kernel_group(int bits, int group) { return bits == 8 ? 32 : group; }
  static constexpr int record_bytes(int bits, int group) {
    return kTileRows * (bits == 0 ? kRecordColumns * 2 : kRecordColumns * bits / 8 + kRecordColumns / group * 4);
  }

  explicit CudaMatrixLayout(const MatrixShape& shape)
      : rows(round_up(shape.rows, kTileRows)),
        columns(round_up(shape.columns, kRecordColumns)),
        group(shape.format.group),
        tile_bytes(columns / kRecordColumns * record_bytes(shape.format.bits, group)) {}

  int64_t weights_offset() const { return rows * 8; }
  int64_t bytes() const { return weights_offset() + rows / kTileRows * tile_bytes; }

  int64_t rows, columns;  // padded
  int group;
  int64_t tile_bytes;
};

// DeltaNet's prefill cuts each sequence into chunks, and keeps a round of them in the scratch buffer.
struct CudaDeltaNetLayout {
  static constexpr int kChunkTokens = 64, kRoundChunks = 16;
  static constexpr int64_t kChunkBytes = 96 * 1024 + 256;  // for each value head

  // The most, for that many tokens in all.
  static constexpr int64_t chunks(int64_t tokens, int64_t sequences) { return (tokens - 1) / kChunkTokens + sequences; }
};

}  // namespace turbo
