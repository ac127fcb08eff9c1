// A rank's weights, workspace and cache on its device, and the work that a step enqueues there.
#pragma once

#include <map>

#include "turbo/core/graph.h"
#include "turbo/engine/step_tables.h"
#include "turbo/engine/workspace.h"
#include "turbo/models/decoder.h"
#include "turbo/ops/backend.h"
#include "turbo/weights/source.h"

namespace turbo {

// All its work goes on the back end's stream. The back end and the plan must outlive it.
class DeviceModel {
 public:
  // Allocates what the plan counts, and loads the weights.
  DeviceModel(Backend& backend, const ModelSpec& spec, const Plan& plan, WeightSource& source);

  const Workspace& workspace() const { return workspace_; }

  // Lets the back end choose its kernels for this model's products.
  void tune();
  // From then on, `run` replays steps of the shape StepShape::decode(size).
  void capture(int size);
  // The shape of the smallest graph that holds a step; its own if none does.
  StepShape padded(const StepShape& shape) const;

  // Runs the step whose tables are in the workspace, from BeginStep through Sample.
  void run(const StepShape& shape);
  // Copies out the logits of some tokens of the step that ran last, and waits for them.
  void read_logits(int first_token, const Tensor& target);
  void poison_page(int page);

 private:
  Batch batch_of(const StepTables& tables, const StepShape& shape) const;
  void enqueue(const StepShape& shape);

  Backend& backend_;
  const Plan& plan_;
  int token_limit_;
  Decoder decoder_;
  Workspace workspace_;
  Buffer cache_;  // [pages, Needs::page_elements] f16
  Pass pass_;
  std::map<int, Graph> graphs_;  // by batch size
};

}  // namespace turbo
