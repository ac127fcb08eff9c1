#include "turbo/engine/plan/census.h"

#include "turbo/core/error.h"

namespace turbo {

// No rank holds more than rank 0.
Census::Stage::Stage(const ModelSpec& spec, const Census& census, std::optional<Range> layers)
    : weights(census.footprint_),
      decoder(spec, {0, census.settings_.tp}, census.footprint_, weights, census.settings_.kv_bits, census.drafts_.most,
              layers) {}

Census::Census(const ModelSpec& spec, const Settings& settings, BackendKind kind)
    : spec_(spec),
      settings_(settings),
      footprint_(footprint_of(kind)),
      drafts_(plan_drafts(spec, kind, settings.speculative, settings.speculative_num_draft_tokens)) {
  const auto& [weights, decoder] = whole();
  const int64_t depth = spec.layers.size();
  require<ModelError>(settings.pp <= depth, "pp: this model's ", depth, " layers cannot be split among ", settings.pp,
                      " stages");
  if (spec.vision) encoder_bytes_ = bytes_of(&ModelSpec::vision);
  if (spec.mtp) {
    mtp_bytes_ = bytes_of(&ModelSpec::mtp);
    const int64_t unread = mtp_bytes_ + encoder_bytes_ + weights.looked_up_bytes();
    drafts_.round_cost = round_cost(mtp_bytes_, weights.bytes() - unread);
  }
  int64_t page_elements = decoder.needs().page_elements;
  if (settings.pp > 1) {
    // Without the MTP head's part of a page, so that a stage with the model's own mix of layers pads no block.
    count_layers();
    page_elements = before_.back().page_elements;
  }
  state_blocks_ = turbo::state_blocks(decoder.needs().state_units, page_elements * size_of(DType::f16));
}

int64_t Census::head_bytes() const {
  const MatrixFormat& format = spec_.tied ? spec_.embedding : spec_.head.format;
  return footprint_.matrix_bytes({whole().decoder.needs().logit_columns, spec_.hidden, format});
}

const Census::Stage& Census::stage(Range layers) const {
  return stages_.try_emplace({layers.first, layers.count}, spec_, *this, layers).first->second;
}

Census::Layers Census::layers(Range run) const {
  const Layers &start = before_[run.first], &end = before_[run.first + run.count];
  return {end.weights_bytes - start.weights_bytes, end.page_elements - start.page_elements,
          end.state_units - start.state_units};
}

template <class Part>
int64_t Census::bytes_of(Part ModelSpec::* part) const {
  ModelSpec rest = spec_;
  (rest.*part).reset();
  return whole().weights.bytes() - Stage(rest, *this, std::nullopt).weights.bytes();
}

void Census::count_layers() {
  WeightCounter weights(footprint_);
  Needs needs;
  Builder builder{spec_, {0, settings_.tp}, footprint_, weights, needs, {}, settings_.kv_bits, drafts_.most};
  before_.emplace_back();
  for (const LayerSpec& layer : spec_.layers) {
    const Layer counted(builder, "", layer);
    before_.push_back({weights.bytes(), needs.page_elements, needs.state_units});
  }
}

}  // namespace turbo
