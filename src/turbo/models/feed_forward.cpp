#include "turbo/models/feed_forward.h"

#include <optional>

#include "turbo/models/projection.h"

namespace turbo {
namespace {

// The hidden activations of some bf16 models pass fp16's 65,504. Scaling by a power of two loses no digits.
constexpr float kHiddenScale = 0x1p-7f;

// A rank takes whole groups of `down`, so shares may differ by one.
Range hidden_share(const FeedForwardSpec& spec, Shard shard) {
  const int64_t unit = column_unit(spec.down.format);
  return share_of(spec.width / unit, shard).times(unit);
}

class FeedForward : public Sublayer {
 public:
  FeedForward(Builder& builder, const std::string& name, const FeedForwardSpec& spec)
      : share_(hidden_share(spec, builder.shard)),
        down_(builder, {ProjectionPart::by_input(name + ".down", spec.down, builder.model.hidden, spec.width, share_,
                                                 builder.shard)}) {
    const auto gate = ProjectionPart::by_output(name + ".gate", spec.gate, spec.width, builder.model.hidden, share_);
    const auto up = ProjectionPart::by_output(name + ".up", spec.up, spec.width, builder.model.hidden, share_);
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
    down_.run(pass, hidden, Epilogue::add, residual, 1 / kHiddenScale);
  }

 private:
  Range share_;
  std::optional<Projection> gate_up_, gate_, up_;  // the first, or the other two
  Projection down_;
};

}  // namespace

bool divides_among(const FeedForwardSpec& spec, int ranks) {
  return spec.width / column_unit(spec.down.format) >= ranks;
}

std::unique_ptr<Sublayer> build_feed_forward(Builder& builder, const std::string& name, const FeedForwardSpec& spec) {
  return std::make_unique<FeedForward>(builder, name, spec);
}

}  // namespace turbo
