#include "turbo/models/feed_forward.h"

#include "turbo/models/experts.h"

namespace turbo {
namespace {

bool has_a_group_each(const FeedForwardSpec& spec, int ranks) {
  return spec.width / column_unit(spec.down.format) >= ranks;
}

// A rank takes whole groups of `down`, so shares may differ by one. If there are too few, they are split.
Range hidden_share(const FeedForwardSpec& spec, Shard shard) {
  const int64_t unit = has_a_group_each(spec, shard.count) ? column_unit(spec.down.format) : kPickedGroup;
  return share_of(spec.width / unit, shard).times(unit);
}

}  // namespace

FeedForward::FeedForward(Builder& builder, const std::string& name, const FeedForwardSpec& spec)
    : share_(hidden_share(spec, builder.shard)),
      down_(builder, name + ".down", {spec.down.format, spec.down.bias, ""}, spec.width, share_,
            !has_a_group_each(spec, builder.shard.count)) {
  StoredMatrix gate = by_output(name + ".gate", spec.gate, spec.width, builder.model.hidden, share_);
  StoredMatrix up = by_output(name + ".up", spec.up, spec.width, builder.model.hidden, share_);
  gate.row_order = up.row_order = spec.down.column_order;
  if (can_fuse(gate, up)) {
    gate_up_ = Projection(builder, {gate, up}, Fusion::interleaved);
  } else {
    gate_ = Projection(builder, {gate});
    up_ = Projection(builder, {up});
  }
  raise_to(builder.needs.inner_width, share_.count);
}

void FeedForward::add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const {
  down_.add_to(residual, hidden_of(x, pass), pass, 1 / kHiddenScale);
}

void FeedForward::store_term(const Tensor& out, const Tensor& x, const Pass& pass) const {
  down_.term().run(pass, hidden_of(x, pass), Epilogue::store, out, 1 / kHiddenScale);
}

Tensor FeedForward::hidden_of(const Tensor& x, const Pass& pass) const {
  const Tensor hidden = table_in(pass.activations.inner, x.rows, share_.count);
  if (gate_up_) {
    gate_up_->run(pass, x, Epilogue::swiglu, hidden, 1, kHiddenScale);
  } else {
    gate_->run(pass, x, Epilogue::store, hidden);
    up_->run(pass, x, Epilogue::swiglu_onto, hidden, 1, kHiddenScale);
  }
  return hidden;
}

bool divides_among(const FeedForwardSpec& spec, int ranks) {
  if (spec.experts && !divides_among(*spec.experts, ranks)) return false;
  return spec.width == 0 || has_a_group_each(spec, ranks) || spec.width / kPickedGroup >= ranks;
}

std::unique_ptr<Sublayer> build_feed_forward(Builder& builder, const std::string& name, const FeedForwardSpec& spec) {
  if (spec.experts) return build_experts(builder, name, spec);
  return std::make_unique<FeedForward>(builder, name, spec);
}

}  // namespace turbo
