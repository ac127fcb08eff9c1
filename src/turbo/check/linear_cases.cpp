// A covering set: each list below steps at its own pace, so that most pairs of choices meet in a few hundred cases.
#include <array>

#include "turbo/check/linear.h"

namespace turbo::check {
namespace {

constexpr MatrixFormat kF16{DType::f16}, kBf16{DType::bf16}, kF32{DType::f32};
constexpr MatrixFormat kAwq{DType::f16, 4, 128, true}, kInt8{DType::f32, 8, 64, false};
constexpr MatrixFormat kFp8{DType::f32, 8, 128, false, true};

constexpr std::array kFormats = {
    kF16,
    kAwq,
    kInt8,
    kBf16,
    MatrixFormat{DType::bf16, 4, 64, true},
    MatrixFormat{DType::f16, 8, 128, true},
    kF32,
    MatrixFormat{DType::f32, 4, 32, true},
    MatrixFormat{DType::bf16, 8, 32, true},
    MatrixFormat{DType::f16, 4, 32, false},
    MatrixFormat{DType::bf16, 4, 128, false},
    kFp8,
    MatrixFormat{DType::bf16, 8, 32, false, true},
};
constexpr std::array kTokens = {1, 7, 8, 9, 16, 17, 32, 33, 64, 65, 129, 300};
constexpr std::array kRows = {1, 31, 33, 64, 130, 16, 257};
constexpr std::array kColumns = {8, 72, 128, 192, 576, 1152, 96, 384};
constexpr std::array kOutputs = {Output::store, Output::add, Output::swiglu, Output::logits, Output::swiglu_onto};
constexpr std::array kParts = {Parts::whole, Parts::stacked, Parts::interleaved};

template <class List>
auto cycle(const List& list, size_t index) {
  return list[index % list.size()];
}

MatrixShape fitting(int64_t rows, int64_t columns, const MatrixFormat& format) {
  return {rows, format.quantized() ? round_up(columns, format.group) : columns, format};
}

void add_tile_edges(std::vector<LinearCase>& cases) {
  for (size_t t = 0; t < kTokens.size(); ++t) {
    for (size_t f = 0; f < kFormats.size(); ++f) {
      const Output output = cycle(kOutputs, t + f);
      const int64_t rows = round_up(cycle(kRows, t + 2 * f), output == Output::swiglu ? 2 : 1);
      const MatrixShape shape = fitting(rows, cycle(kColumns, 3 * t + f), kFormats[f]);
      cases.push_back({kTokens[t], {shape, (t / 2 + f) % 2 == 0, cycle(kParts, t + f / 3)}, output});
    }
  }
}

// Few rows and many columns, which is where a product is split along its sum.
void add_long_sums(std::vector<LinearCase>& cases) {
  size_t index = 0;
  for (const MatrixFormat& format : {kF16, kAwq, kInt8}) {
    for (const int tokens : {1, 16, 33, 129}) {
      cases.push_back({tokens, {fitting(18, 4096 + 136, format), true}, cycle(kOutputs, index++)});
    }
  }
}

void add_wide_ranges(std::vector<LinearCase>& cases) {
  for (size_t f = 0; f < kFormats.size(); ++f) {
    const MatrixCase matrix{fitting(35, 192, kFormats[f]), false, cycle(kParts, f), true};
    for (const int tokens : {3, 40, 260}) cases.push_back({tokens, matrix, Output::logits});
  }
  for (const MatrixFormat& format : {kBf16, kAwq}) {
    const MatrixCase matrix{fitting(66, 128, format), true, Parts::interleaved};
    for (const int tokens : {2, 48, 260}) {
      // Without output_scale, or with y in fp16, each of these would overflow.
      cases.push_back({tokens, matrix, Output::swiglu, 256, 0x1p-8f});
      cases.push_back({tokens, matrix, Output::swiglu_onto, 65536, 0x1p-8f});
      cases.push_back({tokens, matrix, Output::add, 65536});
    }
  }
}

// The largest scale takes y far into both of GELU's tails.
void add_gelus(std::vector<LinearCase>& cases) {
  size_t index = 0;
  for (const Output output : {Output::gelu, Output::gelu_tanh}) {
    for (const int tokens : {3, 40, 260}) {
      cases.push_back({tokens, {fitting(67, 72, kF16), true}, output});
      cases.push_back(
          {tokens, {fitting(36, 128, cycle(kFormats, ++index))}, output, tokens == 3 ? 4096.f : 4, 0x1p-4f});
    }
  }
}

}  // namespace

std::vector<LinearCase> linear_cases() {
  std::vector<LinearCase> cases;
  add_tile_edges(cases);
  add_long_sums(cases);
  add_wide_ranges(cases);
  add_gelus(cases);
  return cases;
}

std::vector<LinearCase> variant_cases() {
  const Output outputs[] = {Output::add, Output::swiglu, Output::store, Output::logits};
  std::vector<LinearCase> cases;
  for (const MatrixFormat& format : std::vector<MatrixFormat>{{DType::f16},
                                                              {DType::f16, 8, 32, true},
                                                              {DType::f16, 4, 32, true},
                                                              {DType::f16, 4, 64, true},
                                                              {DType::f16, 4, 128, true},
                                                              kFp8}) {
    // More than one block of rows, and columns enough to split.
    for (const auto& [tokens, rows, columns] :
         {std::array{3, 38, 4224}, {13, 38, 2176}, {29, 134, 896}, {133, 262, 1152}}) {
      cases.push_back({tokens, {{rows, columns, format}, true}, outputs[(cases.size() + cases.size() / 4) % 4]});
    }
  }
  return cases;
}

std::vector<MatrixCase> embed_cases() {
  std::vector<MatrixCase> cases;
  for (size_t f = 0; f < kFormats.size(); ++f) {
    cases.push_back({fitting(cycle(kRows, f), cycle(kColumns, f), kFormats[f]), f % 2 == 0, cycle(kParts, f)});
    cases.push_back({fitting(67, 328, kFormats[f]), false, cycle(kParts, f + 1), true});
  }
  return cases;
}

}  // namespace turbo::check
