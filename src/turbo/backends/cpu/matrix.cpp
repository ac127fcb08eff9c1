// Packing a matrix, and reading its rows back. PanelLayout describes it.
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

// Deals the two halves of a unit's integers into its even and its odd fields.
template <int Bits>
uint32_t interleaved(uint32_t unit) {
  const auto swap = [&unit](uint32_t low_fields, int distance) {
    const uint32_t differences = (unit ^ unit >> distance) & low_fields;
    unit ^= differences ^ differences << distance;
  };
  swap(0x0000ff00, 8);
  if (Bits == 4) swap(0x00f000f0, 4);
  return unit;
}

template <class Unit, int IntegerBits = 0>
void spread_units(const uint8_t* source, uint8_t* target, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Unit unit;
    std::memcpy(&unit, source + i * sizeof unit, sizeof unit);
    if constexpr (IntegerBits != 0) unit = interleaved<IntegerBits>(unit);
    std::memcpy(target + i * kPanelRows * sizeof unit, &unit, sizeof unit);
  }
}

void pack_row(const PanelLayout& layout, const HostMatrix& part, int64_t row, const PackedRow& packed) {
  const MatrixFormat& format = layout.format;
  const int64_t groups = layout.columns / layout.group_columns, units = units_per_group(layout);
  const int64_t scale_bytes = size_of(format.dtype);
  const auto spread = layout.unit_bytes == 1   ? spread_units<uint8_t>
                      : layout.unit_bytes == 2 ? spread_units<uint16_t>
                      : format.bits == 4       ? spread_units<uint32_t, 4>
                      : format.bits == 8       ? spread_units<uint32_t, 8>
                                               : spread_units<uint32_t>;
  if (part.bias) widen(part.bias.row<uint8_t>(row), part.bias.dtype, packed.bias(), 1);
  for (int64_t group = 0; group < groups; ++group) {
    const uint8_t* source = part.weight.row<uint8_t>(row) + group * units * layout.unit_bytes;
    spread(source, packed.unit(group, 0), units);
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
      if (format.fp8) {
        *out++ = e4m3_to_f32(*unit) * scale;
        continue;
      }
      for (const int half : {0, format.bits}) {
        for (int bit = half; bit < 32; bit += 2 * format.bits) {
          *out++ = static_cast<float>((unit[bit / 8] >> bit % 8 & ((1 << format.bits) - 1)) - zero) * scale;
        }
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

}  // namespace turbo::cpu
