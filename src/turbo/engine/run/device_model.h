// A rank's weights, workspace and cache on its device, and the work that a step enqueues there.
#pragma once

#include <map>

#include "turbo/core/graph.h"
#include "turbo/engine/run/device_images.h"
#include "turbo/engine/step_tables.h"
#include "turbo/engine/workspace.h"
#include "turbo/models/decoder.h"
#include "turbo/ops/communicator.h"
#include "turbo/weights/source.h"

namespace turbo {

// All its work goes on the back end's stream. The back end, the communicator and the plan must outlive it.
class DeviceModel {
 public:
  // Allocates what the plan counts, and loads the weights. A lone rank has no communicator.
  DeviceModel(Backend& backend, Communicator* communicator, const ModelSpec& spec, const Plan& plan, int stage,
              WeightSource& source);

  const Workspace& workspace() const { return workspace_; }
  bool is_first() const { return decoder_.is_first(); }
  bool is_last() const { return decoder_.is_last(); }

  // Lets the back end choose its kernels for this model's products. It runs no collective.
  void tune();
  // From then on, `run` replays steps of the shape StepShape::decode(size, width).
  void capture(GraphShape shape);
  // The shape of the smallest graph that holds a step; its own if none does.
  StepShape padded(const StepShape& shape) const;

  void encode(const Encoding& encoding, const Tensor& staged) { images_->encode(pass_, encoding, staged); }
  // Runs the step whose tables are in the workspace, from BeginStep through Accept. One with embeddings is no graph.
  // A later stage starts from the workspace's residual, and any but the last stops there.
  void run(const StepShape& shape, const std::vector<EmbeddingRun>& embeddings);
  // After that, has the MTP head make drafts for the first `count` sequences. It overwrites what Sample chose.
  void draft(const StepShape& shape, int count, int rounds);
  // Leaves in rank 0's workspace the logits of up to max_batch_size tokens of the step that ran last.
  void run_head(Range tokens);
  // Makes these of the copies that are in the workspace.
  void copy_blocks(Range copies);
  void poison_page(int page);

 private:
  Batch batch_of(const StepTables& tables, const StepShape& shape) const;
  void enqueue(const StepShape& shape, const std::vector<EmbeddingRun>& embeddings = {});
  // From the logits in `own_logits`, for the batch of `pass_`. Returns what takes the choices, on every rank.
  Accept sample(const Tensor& rows, const Tensor& biases, int round);
  // Where this rank's head writes.
  Tensor own_logits(int64_t rows) const;
  void gather_logits(int64_t rows);

  Backend& backend_;
  Communicator* communicator_;
  Shard shard_;
  const Plan& plan_;
  int token_limit_;
  Decoder decoder_;
  Workspace workspace_;
  Buffer cache_;  // [pages, block_elements] f16
  Pass pass_;
  std::optional<DeviceImages> images_;
  std::map<std::pair<int, int>, Graph> graphs_;  // by width, and then by batch size
};

}  // namespace turbo
