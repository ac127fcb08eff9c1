// What a model's parts take on the rank that holds the most of them, counted by the code that loads them.
#pragma once

#include <map>

#include "turbo/engine/plan/plan.h"
#include "turbo/models/decoder.h"

namespace turbo {

class Census {
 public:
  // The layers of a stage, with the embedding, the encoder or the heads if they are its own.
  struct Stage {
    WeightCounter weights;
    Decoder decoder;  // of empty buffers

    Stage(const ModelSpec& spec, const Census& census, std::optional<Range> layers);
  };

  // Layers alone.
  struct Layers {
    int64_t weights_bytes = 0, page_elements = 0, state_units = 0;
  };

  // Throws ModelError for a spec that cannot run, or cannot be cut for those ranks.
  Census(const ModelSpec& spec, const Settings& settings, BackendKind kind);

  const Footprint& footprint() const { return footprint_; }
  const DraftPlan& drafts() const { return drafts_; }
  // Of the whole model, which cover any stage's.
  const OpLimits& limits() const { return whole().decoder.needs().limits; }
  int64_t encoder_bytes() const { return encoder_bytes_; }
  int64_t mtp_bytes() const { return mtp_bytes_; }
  int64_t head_bytes() const;
  int state_blocks() const { return state_blocks_; }

  const Stage& stage(Range layers) const;
  // It takes no time to speak of, and is only for a pipeline.
  Layers layers(Range run) const;

 private:
  const Stage& whole() const { return stage({0, static_cast<int64_t>(spec_.layers.size())}); }
  template <class Part>
  int64_t bytes_of(Part ModelSpec::* part) const;
  void count_layers();

  const ModelSpec& spec_;
  const Settings& settings_;
  Footprint footprint_;
  DraftPlan drafts_;
  int64_t encoder_bytes_ = 0, mtp_bytes_ = 0;
  int state_blocks_ = 0;
  std::vector<Layers> before_;                                   // [layers + 1]: the sums of those before each
  mutable std::map<std::pair<int64_t, int64_t>, Stage> stages_;  // by their first layer and their count
};

}  // namespace turbo
