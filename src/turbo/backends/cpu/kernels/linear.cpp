#include "turbo/backends/cpu/kernels/entries.h"
#include "turbo/backends/cpu/kernels/product.h"

namespace turbo::cpu::TURBO_KERNEL_ISA {
namespace {

constexpr int kBlockRows = kBlockPanels * kPanelRows;
// This many columns of a panel take half of an L1 cache in fp32, and are a whole number of groups.
constexpr int64_t kSliceColumns = 256;
constexpr int64_t kPrefetchBytes = 3072;  // as much as memory delivers in a few times its latency

template <class Format>
int64_t bytes_of_columns(const PanelLayout& layout, int64_t columns) {
  return Format::kQuantized ? columns / layout.group_columns * layout.group_bytes
                            : columns / Format::kUnitColumns * Format::kUnitBytes * kPanelRows;
}

// The first panel in fp32, as [columns][kPanelRows].
template <class Format>
__attribute__((flatten)) void widen_panel(const Panels& panels, float* wide) {
  for_each_column<Format, 1>(panels, [wide](int64_t column, int, const Floats* weights) {
    TURBO_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(wide + column * kPanelRows + v * kLanes, weights[v]);
  });
}

// sums: [tokens, kBlockRows]
template <class Format>
void multiply_block(const LinearBlock& block, float* sums) {
  const PanelLayout& layout = *block.layout;
  const uint8_t* groups = block.panels + kBiasBytes;
  const int panels = (block.rows + kPanelRows - 1) / kPanelRows;
  if (block.tokens <= kTileTokens) {
    multiply<Format>({block.x, layout.columns, block.tokens, sums, kBlockRows, false},
                     {groups, layout.panel_bytes, panels, layout.columns, groups + kPrefetchBytes, &layout});
    return;
  }
  // More tokens than one tile holds share the cost of decoding each weight.
  alignas(64) float wide[kSliceColumns * kPanelRows];
  const auto* wide_bytes = reinterpret_cast<const uint8_t*>(wide);
  for (int64_t first = 0; first < layout.columns; first += kSliceColumns) {
    const int64_t columns = smaller(kSliceColumns, layout.columns - first);
    const uint8_t* slice = groups + bytes_of_columns<Format>(layout, first);
    for (int p = 0; p < panels; ++p) {
      const uint8_t* source = slice + p * layout.panel_bytes;
      const uint8_t* next =
          p + 1 < panels ? source + layout.panel_bytes : slice + bytes_of_columns<Format>(layout, columns);
      widen_panel<Format>({source, 0, 1, columns, source, &layout}, wide);
      multiply<F32>({block.x + first, layout.columns, block.tokens, sums + p * kPanelRows, kBlockRows, first > 0},
                    {wide_bytes, 0, 1, columns, next, nullptr});
    }
  }
}

TURBO_INLINE Floats silu(Floats x) {
  const Floats decay = exp_negative(x < 0 ? x : -x);
  return (x < 0 ? x * decay : x) / (1 + decay);
}

// Applies the epilogue to one token's sums.
void finish(const LinearBlock& block, float* y, float* out) {
  for (int row = 0; row < block.rows; row += kLanes) {
    const uint8_t* bias =
        block.panels + row / kPanelRows * block.layout->panel_bytes + row % kPanelRows * sizeof(float);
    store(y + row, load(y + row) * block.input_scale + load(bias));
  }
  const int width = block.epilogue == Epilogue::swiglu ? block.rows / 2 : block.rows;
  for (int i = 0; i < width; i += kLanes) {
    Floats result = load(y + i);
    if (block.epilogue == Epilogue::add) {
      result += load_some(out + i, width - i, 0);
    } else if (block.epilogue == Epilogue::swiglu_onto) {
      result *= block.output_scale * silu(load_some(out + i, width - i, 0));
    } else if (block.epilogue == Epilogue::swiglu) {
      const Floats low = load(y + 2 * i), high = load(y + 2 * i + kLanes);
      result = block.output_scale * silu(every_other<0>(low, high)) * every_other<1>(low, high);
    }
    store_some(out + i, width - i, result);
  }
}

}  // namespace

void linear(const LinearBlock& block) {
  alignas(64) float sums[kBlockTokens * kBlockRows];
  const MatrixFormat& format = block.layout->format;
  if (format.bits == 4) {
    multiply_block<Quantized<4>>(block, sums);
  } else if (format.fp8) {
    multiply_block<Fp8>(block, sums);
  } else if (format.bits == 8) {
    multiply_block<Quantized<8>>(block, sums);
  } else if (format.dtype == DType::bf16) {
    multiply_block<Bf16>(block, sums);
  } else if (format.dtype == DType::f16) {
    multiply_block<F16>(block, sums);
  } else {
    multiply_block<F32>(block, sums);
  }
  for (int t = 0; t < block.tokens; ++t) finish(block, sums + t * kBlockRows, block.out + t * block.out_stride);
}

}  // namespace turbo::cpu::TURBO_KERNEL_ISA
