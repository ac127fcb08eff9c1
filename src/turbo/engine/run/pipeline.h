// The stages of one model, as the one executor that the scheduler feeds.
#pragma once

#include <memory>
#include <vector>

#include "turbo/engine/run/team.h"

namespace turbo {

// Each stage gets a thread, which runs the steps in order, so several stages work on as many steps at once.
// A step may take a sequence's token from the device only once the step that sampled it has been finished.
// With `in_turns`, only one stage works at a time.
std::unique_ptr<Executor> make_pipeline(std::vector<std::unique_ptr<Stage>> stages, const Plan& plan, bool in_turns);

// Loads the plan's stages one after another, as `load_team` does. A lone stage needs no thread, and is the executor.
std::unique_ptr<Executor> load_pipeline(std::vector<Devices> stages, const ModelSpec& spec, const Plan& plan,
                                        WeightSource& source);

}  // namespace turbo
