#include "turbo/backends/cpu/launch.h"
#include "turbo/ops/slots.h"

namespace turbo::cpu {

void launch(const Resources&, const BeginStep& op) {
  const StepBeginning step(op);
  for (int index = 0; index < op.batch.sequences.rows; ++index) step.write(index, step.resolve(index), 0, 1);
}

void launch(const Resources&, const Accept& op) {
  const StepEnding step(op);
  for (int index = 0; index < op.rows.rows; ++index) step.accept(index);
}

}  // namespace turbo::cpu
