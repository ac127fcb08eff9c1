// What a rank does with a step's images: it runs the encoder, and moves embeddings to and from their table.
#pragma once

#include "turbo/engine/step.h"
#include "turbo/engine/workspace.h"
#include "turbo/ops/backend.h"

namespace turbo {

// Throws unless all of a step's images, pieces and rows are within the plan.
void validate_images(const Step& step, const Plan& plan);

// All its work goes on the back end's stream. Its arguments must outlive it.
class DeviceImages {
 public:
  DeviceImages(Backend& backend, const VisionEncoder& encoder, const Plan& plan, const Workspace& workspace)
      : backend_(backend), encoder_(encoder), plan_(plan), workspace_(workspace) {}

  // It overwrites the decoder's activations. `staged` is the step's own pinned memory for pixels.
  void encode(const Pass& pass, const Encoding& encoding, const Tensor& staged) const;
  // Names the ops of the largest batch to a pass that does not run them.
  void rehearse(const Pass& pass) const;
  // Lays embeddings over those of their placeholders.
  void splice(const std::vector<EmbeddingRun>& runs, const Tensor& residual) const;

 private:
  void upload(const Encoding& encoding, const Tensor& staged) const;

  Backend& backend_;
  const VisionEncoder& encoder_;
  const Plan& plan_;
  const Workspace& workspace_;
};

}  // namespace turbo
