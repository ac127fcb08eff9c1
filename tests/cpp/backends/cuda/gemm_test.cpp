// The op suite sees only the kernel that a product would get here. On another card, any candidate may win.
#include <gtest/gtest.h>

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
  EXPECT_EQ(contents().rfind("w4g128-1024x2048-2 streaming-", 0), 0u) << contents();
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
