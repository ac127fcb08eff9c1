// All that touches a packed matrix. PanelLayout describes it.
#include <algorithm>
#include <cstring>

#include "turbo/backends/cpu/launch.h"
#include "turbo/core/math.h"

namespace turbo::cpu {
namespace {

// Where one row's share of each part of its panel lies.
class PackedRow {
 public:
  PackedRow(const Matrix& matrix, const PanelLayout& layout, int64_t row)
      : layout_(layout),
        panel_(matrix.storage->as<uint8_t>() + row / kPanelRows * layout.panel_bytes),
        lane_(row % kPanelRows) {}

  float* bias() const { return reinterpret_cast<float*>(panel_) + lane_; }
  uint8_t* scale(int64_t group) const { return start_of(group) + lane_ * size_of(layout_.format.dtype); }
  uint8_t* zero(int64_t group) const { return start_of(group) + layout_.zeros_offset + lane_; }
  uint8_t* unit(int64_t group, int64_t index) const {
    return start_of(group) + layout_.weights_offset + (index * kPanelRows + lane_) * layout_.unit_bytes;
  }

 private:
  uint8_t* start_of(int64_t group) const { return panel_ + kBiasBytes + group * layout_.group_bytes; }

  const PanelLayout& layout_;
  uint8_t* panel_;
  int64_t lane_;
};

int64_t units_per_group(const PanelLayout& layout) {
  return (layout.group_bytes - layout.weights_offset) / (kPanelRows * layout.unit_bytes);
}

template <int UnitBytes>
void spread_units(const uint8_t* source, uint8_t* target, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(target + i * kPanelRows * UnitBytes, source + i * UnitBytes, UnitBytes);
}

void pack_row(const PanelLayout& layout, const HostMatrix& part, int64_t row, const PackedRow& packed) {
  const MatrixFormat& format = layout.format;
  const int64_t groups = layout.columns / layout.group_columns, units = units_per_group(layout);
  const int64_t scale_bytes = size_of(format.dtype);
  if (part.bias) widen(part.bias.row<uint8_t>(row), part.bias.dtype, packed.bias(), 1);
  for (int64_t group = 0; group < groups; ++group) {
    const uint8_t* source = part.weight.row<uint8_t>(row) + group * units * layout.unit_bytes;
    (layout.unit_bytes == 2 ? spread_units<2> : spread_units<4>)(source, packed.unit(group, 0), units);
    if (!format.quantized()) continue;
    std::memcpy(packed.scale(group), part.scales.row<uint8_t>(row) + group * scale_bytes, scale_bytes);
    if (format.zeros) *packed.zero(group) = part.zeros.row<uint8_t>(row)[group];
  }
}

void unpack_row(const PanelLayout& layout, const PackedRow& packed, float* out) {
  const MatrixFormat& format = layout.format;
  const int64_t units = units_per_group(layout), unit_columns = layout.group_columns / units;
  if (!format.quantized()) {
    for (int64_t i = 0; i < units; ++i) widen(packed.unit(0, i), format.dtype, out + i * unit_columns, unit_columns);
    return;
  }
  for (int64_t group = 0; group < layout.columns / format.group; ++group) {
    float scale = 0;
    widen(packed.scale(group), format.dtype, &scale, 1);
    const int zero = format.zeros ? *packed.zero(group) : 1 << (format.bits - 1);
    for (int64_t i = 0; i < units; ++i) {
      const uint8_t* unit = packed.unit(group, i);
      for (int bit = 0; bit < 32; bit += format.bits) {
        const int integer = unit[bit / 8] >> bit % 8 & ((1 << format.bits) - 1);
        *out++ = (format.fp8 ? e4m3_to_f32(integer) : static_cast<float>(integer - zero)) * scale;
      }
    }
  }
}

}  // namespace

void pack(ThreadPool& pool, Matrix& matrix, const HostMatrix& part, int64_t first_row, int64_t row_step) {
  constexpr int64_t kTaskRows = 4 * kPanelRows;  // so that threads seldom write to the same panel
  const PanelLayout layout = panel_layout(matrix.shape);
  pool.run(ceil_div(part.shape.rows, kTaskRows), [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < std::min((task + 1) * kTaskRows, part.shape.rows); ++row) {
      pack_row(layout, part, row, PackedRow(matrix, layout, first_row + row * row_step));
    }
  });
}

void launch(const Resources& cpu, const Embed& op) {
  const PanelLayout layout = panel_layout(op.table->shape);
  cpu.pool.run(op.out.rows, [&](int64_t token) {
    const int64_t row = std::min<int64_t>(op.ids.as<uint32_t>()[token], op.table->shape.rows - 1);
    unpack_row(layout, PackedRow(*op.table, layout, row), op.out.row<float>(token));
  });
}

void launch(const Resources& cpu, const Linear& op) {
  if (op.x.rows == 0) return;
  const PanelLayout layout = panel_layout(op.matrix->shape);
  const int64_t rows = op.matrix->shape.rows, tokens = op.x.rows;
  const int64_t token_blocks = ceil_div(tokens, kBlockTokens);
  int64_t block_rows = kBlockPanels * kPanelRows;
  while (block_rows > kPanelRows && token_blocks * ceil_div(rows, block_rows) < kTasksPerThread * cpu.pool.threads()) {
    block_rows /= 2;
  }
  const int64_t row_blocks = ceil_div(rows, block_rows);
  cpu.pool.run(token_blocks * row_blocks, [&](int64_t task) {
    const int64_t token = task / row_blocks * kBlockTokens, row = task % row_blocks * block_rows;
    LinearBlock block;
    block.layout = &layout;
    block.panels = op.matrix->storage->as<uint8_t>() + row / kPanelRows * layout.panel_bytes;
    block.rows = static_cast<int>(std::min(block_rows, rows - row));
    block.tokens = static_cast<int>(std::min<int64_t>(kBlockTokens, tokens - token));
    block.x = op.x.row<float>(token);
    block.out = op.out.row<float>(token) + (op.epilogue == Epilogue::swiglu ? row / 2 : row);
    block.out_stride = op.out.stride;
    block.epilogue = op.epilogue;
    block.input_scale = op.input_scale;
    block.output_scale = op.output_scale;
    cpu.kernels.linear(block);
  });
}

}  // namespace turbo::cpu
