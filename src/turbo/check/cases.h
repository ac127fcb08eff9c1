// The comparisons of this folder behind one face, and the device that they are run on.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "turbo/check/accept.h"
#include "turbo/check/attention.h"
#include "turbo/check/copy.h"
#include "turbo/check/delta_net.h"
#include "turbo/check/experts.h"
#include "turbo/check/linear.h"
#include "turbo/check/norm.h"
#include "turbo/check/patch_attention.h"
#include "turbo/check/sample.h"
#include "turbo/check/step.h"
#include "turbo/check/vision.h"

namespace turbo::check {

// A device to check. Checks open back ends of their own on it, so they leave no memory or choice of kernel behind.
struct Subject {
  std::string name;  // "the CPU", or a card with its number and bus id
  BackendKind kind = BackendKind::cpu;
  int threads = 1;
  std::function<std::unique_ptr<Backend>()> open;  // with checks on, so that an overrun shows
};

// Inputs, and the reference's answer to them.
struct Comparison {
  OpLimits limits;
  std::function<double(Backend&)> run;  // with every kernel that could serve the op
};

struct Case {
  std::string op;
  std::string name;
  std::function<Comparison()> build;  // which runs the reference
};

Case case_of(const StepCase& spec);
Case case_of(const CopyCase& spec);
Case case_of(const MatrixCase& spec);  // of Embed
Case case_of(const NormCase& spec);
Case case_of(const GatherCase& spec);
Case case_of(const LinearCase& spec);
Case case_of(const ExpertsCase& spec);
Case case_of(const ScaleCase& spec);
Case case_of(const AttentionCase& spec);
Case case_of(const DeltaNetCase& spec);
Case case_of(const AcceptCase& spec);
Case case_of(const SampleCase& spec);
Case case_of(const PatchesCase& spec);
Case case_of(const AddAndNormCase& spec);
Case case_of(const PatchRopeCase& spec);
Case case_of(const PatchAttentionCase& spec);

// The whole op suite. An op comes after those that its cases rely on, so the first to fail is the one at fault.
std::vector<Case> all_cases(BackendKind kind);

struct Verdict {
  double share = 0;     // the most that was used of a tolerance
  std::string failure;  // empty if the case passed
  bool fatal = false;   // the device has faulted, and runs nothing more
};

// On a back end that is prepared for this case alone. Throws only for lack of memory.
Verdict try_case(const Subject& subject, const Case& tried);

// On one back end. The first failure is a DeviceError that names the op, case, kernel, library and card.
void require_cases(const Subject& subject, const std::vector<Case>& cases);

}  // namespace turbo::check
