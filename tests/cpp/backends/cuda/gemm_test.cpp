// The op suite sees only the kernel that a product would get here. On another card, any candidate may win.
#include <gtest/gtest.h>

#include <cstdio>
#include <fstream>
#include <optional>

#include "support/backends.h"
#include "support/environment.h"
#include "turbo/check/linear.h"

namespace turbo::test {
namespace {

using namespace check;

template <class Parameter>
class CudaTest : public testing::TestWithParam<Parameter> {
  void SetUp() override {
    if (const std::string why = why_unavailable(BackendKind::cuda); !why.empty()) GTEST_SKIP() << why;
  }
};

using GemmCandidates = CudaTest<LinearCase>;

TEST_P(GemmCandidates, AllMatchTheReference) {
  const LinearCheck check(GetParam());
  const std::unique_ptr<Backend> backend = open(BackendKind::cuda);
  prepare_poisoned(*backend, check.limits());
  EXPECT_NO_THROW(check.run_every_variant(*backend));
}

INSTANTIATE_TEST_SUITE_P(cuda, GemmCandidates, testing::ValuesIn(variant_cases()),
                         [](const auto& test) { return name_of(test.param); });

using GemmOfManyTiles = CudaTest<LinearCase>;

// Hopper's blocks take several tiles each, and share those of the last wave, which only large products show.
TEST_P(GemmOfManyTiles, MatchesTheReference) {
  const std::unique_ptr<Backend> backend = open(BackendKind::cuda);
  if (backend->name() != "cuda sm_90a") GTEST_SKIP() << "only Hopper's library has these kernels";
  const LinearCheck check(GetParam());
  prepare_poisoned(*backend, check.limits());
  EXPECT_NO_THROW(check.run_every_variant(*backend));
}

constexpr MatrixFormat kAwq{DType::f16, 4, 128, true};
INSTANTIATE_TEST_SUITE_P(cuda, GemmOfManyTiles,
                         testing::Values(LinearCase{2, {{256 * 135, 896, kAwq}}, Output::add},
                                         LinearCase{1100, {{4000, 128, kAwq}, true}, Output::swiglu},
                                         LinearCase{150, {{300, 4096, kAwq}}, Output::store},
                                         LinearCase{2500, {{3400, 72, {DType::f16}}, true}, Output::gelu}),
                         [](const auto& test) { return name_of(test.param); });

using GemmOfOneToken = CudaTest<int>;

// What can be counted of a card that cannot be timed. tools/check_machine_code.py counts the loads themselves.
TEST_P(GemmOfOneToken, FillsTheCardAndMovesLittleBesidesTheWeights) {
  constexpr int kMultiprocessors = 80;
  const std::unique_ptr<Backend> backend = open(BackendKind::cuda);
  if (backend->name() != "cuda sm_70") GTEST_SKIP() << "these are the V100's bounds";
  backend->prepare({});
  // Layers of models from 4 to 32 billion weights, whole and on one of four ranks.
  for (const auto& [rows, columns] : {std::pair{10240, 5120},
                                      {5120, 8192},
                                      {51200, 5120},
                                      {5120, 25600},
                                      {2560, 5120},
                                      {5120, 2048},
                                      {2048, 4096},
                                      {1536, 4096},
                                      {2560, 9728},
                                      {151936, 2560}}) {
    for (const MatrixFormat& format : {MatrixFormat{DType::f16}, {DType::f16, 4, 128, true}, {DType::f16, 8, 128}}) {
      const Matrix matrix{{rows, columns, format}, {}};
      const std::string guess =
          backend->variants(Linear{{nullptr, DType::f16, 1, columns, columns, {}}, &matrix, {}, {}})[0];
      int block_rows = 0, splits = 0;
      ASSERT_EQ(std::sscanf(guess.c_str(), "streaming-%dx%*dx%*d-%*d/%d", &block_rows, &splits), 2) << guess;
      EXPECT_GE(rows / block_rows * splits, kMultiprocessors) << rows << "x" << columns << ": " << guess;

      // A checkpoint has an fp16 scale and a packed zero for each group. Partial sums are written and read in fp32.
      const double bits = format.quantized() ? format.bits + (16. + format.bits) / format.group : 16;
      const double moved =
          backend->footprint().matrix_bytes(matrix.shape) + 2 * columns + 8 * rows * (splits > 1 ? 1 + splits : 1);
      EXPECT_LE(moved, 1.05 * bits / 8 * rows * columns) << rows << "x" << columns << ": " << guess;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, GemmOfOneToken, testing::Values(0));

class GemmTuning : public CudaTest<int> {
 protected:
  // Tunes a product that is just large enough for it, then checks the winner.
  void start(const std::filesystem::path& folder) {
    const std::unique_ptr<Backend> backend = open(BackendKind::cuda, 1, folder);
    prepare_poisoned(*backend, check().limits());
    {
      Rig rig(*backend);
      const Matrix matrix = backend->create_matrix("matrix", kShape);
      backend->tune({{rig.blank("x", DType::f16, 1, kShape.columns), &matrix, Epilogue::store,
                      rig.blank("out", DType::f16, 1, kShape.rows)}});
    }
    check().run(*backend);
  }

  const LinearCheck& check() {
    if (!check_) check_.emplace(LinearCase{1, {kShape}});
    return *check_;
  }

  std::filesystem::path file() const { return std::filesystem::directory_iterator(folder_.path())->path(); }
  std::string contents() const { return concat(std::ifstream(file()).rdbuf()); }

  static constexpr MatrixShape kShape{1024, 2048, {DType::f16, 4, 128, true}};
  TemporaryFolder folder_;
  std::optional<LinearCheck> check_;
};

TEST_P(GemmTuning, WinnersAreKeptAndNotTimedAgain) {
  start(folder_.path());
  EXPECT_EQ(contents().rfind("w4g128-1024x2048-2 ", 0), 0u) << contents();
  const auto written = std::filesystem::last_write_time(file());
  start(folder_.path());
  EXPECT_EQ(std::filesystem::last_write_time(file()), written);
}

TEST_P(GemmTuning, ADamagedFileIsIgnoredAndMended) {
  start(folder_.path());
  std::ofstream(file()) << "\xff\xfe junk\n\nw4g128-1024x2048-2 streaming-32x8x128-8/99999\nw4g128";
  start(folder_.path());
  EXPECT_EQ(contents().find("99999"), std::string::npos) << contents();
}

TEST_P(GemmTuning, AFolderThatCannotBeMadeIsIgnored) {
  std::ofstream(folder_.path() / "file") << "in the way";
  start(folder_.path() / "file" / "folder");
  EXPECT_EQ(contents(), "in the way");
}

INSTANTIATE_TEST_SUITE_P(cuda, GemmTuning, testing::Values(0));

}  // namespace
}  // namespace turbo::test
