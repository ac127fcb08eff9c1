#include "turbo/models/feed_forward.h"

#include <optional>

#include "turbo/models/projection.h"

namespace turbo {
namespace {

// The hidden activations of some bf16 models pass fp16's 65,504. Scaled by this they may reach 8 million, and
// those under 1/128 keep an absolute error of 4e-6.
constexpr float kHiddenScale = 0x1p-7f;

bool has_a_group_each(const FeedForwardSpec& spec, int ranks) {
  return spec.width / column_unit(spec.down.format) >= ranks;
}

// A rank takes whole groups of `down`, so shares may differ by one. If there are too few, they are split.
Range hidden_share(const FeedForwardSpec& spec, Shard shard) {
  const int64_t unit = has_a_group_each(spec, shard.count) ? column_unit(spec.down.format) : kPickedGroup;
  return share_of(spec.width / unit, shard).times(unit);
}

// The hidden activations are made in the order of `down`'s stored columns, so it needs no column order of its own.
class FeedForward : public Sublayer {
 public:
  FeedForward(Builder& builder, const std::string& name, const FeedForwardSpec& spec)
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

  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const override {
    const Tensor hidden = table_in(pass.activations.inner, x.rows, share_.count);
    if (gate_up_) {
      gate_up_->run(pass, x, Epilogue::swiglu, hidden, 1, kHiddenScale);
    } else {
      gate_->run(pass, x, Epilogue::store, hidden);
      up_->run(pass, x, Epilogue::swiglu_onto, hidden, 1, kHiddenScale);
    }
    down_.add_to(residual, hidden, pass, 1 / kHiddenScale);
  }

 private:
  Range share_;
  std::optional<Projection> gate_up_, gate_, up_;  // the first, or the other two
  OutputProjection down_;
};

}  // namespace

bool divides_among(const FeedForwardSpec& spec, int ranks) {
  return has_a_group_each(spec, ranks) || spec.width / kPickedGroup >= ranks;
}

std::unique_ptr<Sublayer> build_feed_forward(Builder& builder, const std::string& name, const FeedForwardSpec& spec) {
  return std::make_unique<FeedForward>(builder, name, spec);
}

}  // namespace turbo
