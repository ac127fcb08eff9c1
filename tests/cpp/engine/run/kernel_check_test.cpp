#include "turbo/engine/run/kernel_check.h"

#include <gtest/gtest.h>

#include <utility>

#include "engine/faults.h"
#include "support/backends.h"
#include "support/throws.h"
#include "support/tiny_model.h"
#include "support/tiny_vision.h"
#include "support/wrong_kernel.h"
#include "turbo/engine/run/team.h"

namespace turbo::test {
namespace {

constexpr MatrixFormat kDense{DType::f16}, kAwq{DType::f16, 4, 128, true};

class KernelCheck : public testing::TestWithParam<BackendKind> {
 protected:
  void SetUp() override {
    if (const std::string why = why_unavailable(GetParam()); !why.empty()) GTEST_SKIP() << why;
  }

  Plan plan_for(const ModelSpec& spec, int tp = 1) const {
    Settings settings;
    settings.tp = tp;
    settings.threads = 2;
    return make_plan(spec, settings, {GetParam(), "", 16 * kGiB});
  }

  void start(const ModelSpec& spec, WrongKernel& wrong, int tp = 1) const {
    check::require_cases(subject_with(GetParam(), wrong), start_up_cases(spec, plan_for(spec, tp), GetParam()));
  }

  static ModelSpec spec_with(const MatrixFormat& format, bool column_orders = false) {
    TinyOptions options;
    options.hidden = 128;
    options.head_dim = 64;
    options.width = 256;
    options.format = format;
    options.column_orders = column_orders;
    return tiny_spec(options);
  }
};

TEST_P(KernelCheck, APlantedWrongKernelIsCaughtAndNamedInEachOp) {
  ModelSpec spec = spec_with(kAwq, true);
  spec.layers.push_back({DeltaNetSpec{{2, 2, 32, 32}, {}, {}, {}, {}, {}, {}, {}}, spec.layers[0].feed_forward});
  attention_of(spec.layers[0]).gate = attention_of(spec.layers[0]).q;
  spec.layers[1].feed_forward = {0, {}, {}, {}, ExpertsSpec{4, 2, 256, true, {kDense, false, ""}, kAwq, kAwq, {}}};
  spec.vision = tiny_vision_spec(Tower::qwen);
  WrongKernel none{""};
  start(spec, none, 2);
  ASSERT_EQ(none.ops_run.size(), std::variant_size_v<Op>);
  for (const std::string& op : none.ops_run) {
    WrongKernel wrong{op};
    const bool shared = op == "RopeAndCache" || op == "Attention";
    const std::string named = shared ? ": " + op + "'s " : op + " failed its start-up check on the test's device";
    EXPECT_TRUE(throws<DeviceError>([&] { start(spec, wrong, 2); }, named)) << op;
  }
}

TEST_P(KernelCheck, AWrongKernelRefusesTheModelBeforeAWeightIsRead) {
  struct Unread : WeightSource {
    HostTensor read(const std::string& name) override { fail<ModelError>(name, " was read"); }
  } source;
  const ModelSpec spec = spec_with(kDense);
  WrongKernel wrong{"RmsNorm"};
  Devices devices(open(GetParam()));
  devices.subjects = {subject_with(GetParam(), wrong)};
  const std::string library = devices.backends[0]->name();
  EXPECT_TRUE(throws<DeviceError>([&] { load_team(std::move(devices), spec, plan_for(spec), source); },
                                  "RmsNorm failed its start-up check on the test's device, with " + library +
                                      ", in case 5x128: out: 1 of 640 values are wrong"));
  EXPECT_TRUE(throws<DeviceError>([&] { start(spec, wrong); }, "run `turbo check`"));
}

TEST_P(KernelCheck, OpsThatTheModelDoesNotUseAreLeftOut) {
  WrongKernel none{""};
  start(spec_with(kDense), none);
  EXPECT_EQ(none.ops_run, (std::set<std::string>{"Accept", "Attention", "BeginStep", "Embed", "Linear", "RmsNorm",
                                                 "RopeAndCache", "Sample"}));
}

TEST_P(KernelCheck, AFailureAtEachOfItsAllocationsIsThrownAndNothingStaysHeld) {
  const ModelSpec spec = spec_with(kDense);
  const std::vector<check::Case> cases = start_up_cases(spec, plan_for(spec), GetParam());
  Faults faults;
  const auto open_faulty = [&] {
    Devices devices = open_faulty_devices({GetParam()}, Checks::on, faults);
    return std::move(std::exchange(devices.backends, {}).front());
  };
  const check::Subject subject{"", GetParam(), 2, open_faulty};
  int passes = 0;
  do {
    faults.plant(Site::allocation, 0, passes++);
    const auto result = throws<OutOfMemoryError>([&] { check::require_cases(subject, cases); }, Faults::kMessage);
    ASSERT_EQ(static_cast<bool>(result), faults.struck()) << result.message();
    ASSERT_EQ(faults.held, 0);
  } while (faults.struck());
  EXPECT_GT(passes, 3);
}

// A false alarm would keep a good model from starting.
TEST_P(KernelCheck, RightKernelsPassWhateverTheModel) {
  const MatrixFormat formats[] = {{DType::bf16}, {DType::f32, 8, 64}, {DType::bf16, 4, 32, true}, kAwq, {DType::f32}};
  const int head_dims[] = {128, 8, 80, 64, 256, 96, 16}, groups[] = {8, 1, 7, 3, 4, 16, 2, 5};
  for (int index = 0; index < (GetParam() == BackendKind::cuda ? 5 : 24); ++index) {
    TinyOptions options;
    options.hidden = 128 * (1 + index);
    options.kv_heads = 16;
    options.heads = 16 * groups[index % 8];
    options.head_dim = head_dims[index % 7];
    options.context = index % 6 == 2 ? 3 : 4096;
    options.window = index % 3 == 1 ? 100 : 0;
    options.format = formats[index % 5];
    options.bias = index % 2;
    options.qk_norm = index % 4 < 2;
    ModelSpec spec = tiny_spec(options);
    if (index % 4 == 3) spec.layers[1].feed_forward.up.format = kDense;
    if (index < 4) spec.vision = tiny_vision_spec(static_cast<Tower>(index));
    if (index % 3 == 2) spec.rope.scale = 1.1f;
    WrongKernel none{""};
    EXPECT_NO_THROW(start(spec, none)) << index;
    if (index % 5 >= 3) continue;
    Plan plan = plan_for(spec);
    plan.kv_bits = index % 2 ? 4 : 8;
    std::vector<check::Case> cases = start_up_cases(spec, plan, GetParam());
    const auto other_op = [](const check::Case& it) { return it.op != std::string("RopeAndCache, Attention"); };
    cases.erase(std::remove_if(cases.begin(), cases.end(), other_op), cases.end());
    EXPECT_NE(cases.back().name.find(concat("_kv", plan.kv_bits)), std::string::npos) << cases.back().name;
    EXPECT_NO_THROW(check::require_cases(subject_with(GetParam(), none), cases)) << index;
  }
}

using CandidateCheck = KernelCheck;

TEST_P(CandidateCheck, EveryKernelThatTuningCouldPickForARealMatrixIsRun) {
  const auto unsplit = [](const std::string& variant) { return variant.substr(0, variant.find('/')); };
  for (const MatrixFormat& format : {kDense, kAwq, {DType::f16, 4, 32, true}, {DType::f16, 8, 64}}) {
    ModelSpec spec = spec_with(format);
    spec.head.format = format;
    spec.context = 8192;
    WrongKernel none{""};
    start(spec, none);
    std::set<std::string> run;
    for (const std::string& variant : none.variants_run) run.insert(unsplit(variant));

    const Plan plan = plan_for(spec);
    const std::unique_ptr<Backend> backend = open(GetParam());
    backend->prepare(plan.limits);
    const Matrix matrix{{5120, 8192, format}, {}};
    for (int tokens = 1; tokens <= plan.step_tokens; tokens *= 2) {
      const Linear op{Tensor::host(nullptr, DType::f16, tokens, 8192), &matrix, Epilogue::store, {}};
      for (const std::string& variant : backend->variants(op)) {
        EXPECT_EQ(run.count(unsplit(variant)), 1u) << variant << " for " << tokens << " tokens, " << format.bits;
      }
    }
  }
}

TEST_P(CandidateCheck, OneWrongCandidateIsNamed) {
  const ModelSpec spec = spec_with(kAwq);
  WrongKernel none{""};
  start(spec, none);
  for (const std::string family : {"streaming", "tiled", "large"}) {
    const std::string variant = *std::prev(none.variants_run.lower_bound(family + "~"));
    ASSERT_EQ(variant.rfind(family, 0), 0u);
    WrongKernel wrong{"Linear", variant, family == "tiled"};
    EXPECT_TRUE(throws<DeviceError>([&] { start(spec, wrong); }, ": kernel " + variant + ": "));
  }
}

INSTANTIATE_TEST_SUITE_P(cpu, KernelCheck, testing::Values(BackendKind::cpu));
INSTANTIATE_TEST_SUITE_P(cuda, KernelCheck, testing::Values(BackendKind::cuda));
INSTANTIATE_TEST_SUITE_P(cuda, CandidateCheck, testing::Values(BackendKind::cuda));

}  // namespace
}  // namespace turbo::test
