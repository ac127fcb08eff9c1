#include "turbo/models/experts.h"

#include <optional>

#include "turbo/models/feed_forward.h"

namespace turbo {
namespace {

// Experts are a few groups wide and hold most of the weights, so one group more would overload a rank.
bool splits_groups(const ExpertsSpec& spec, int ranks) {
  return spec.down.group > kPickedGroup && spec.width / spec.down.group % ranks != 0;
}

int64_t unit_of(const ExpertsSpec& spec, int ranks) {
  return splits_groups(spec, ranks) ? kPickedGroup : column_unit(spec.down);
}

// Every rank routes every token, and holds the same share of each expert's hidden units. So ranks have equal work
// whatever is chosen, and their terms meet in the one sum that a dense layer has too.
class Experts : public Sublayer {
 public:
  Experts(Builder& builder, const std::string& name, const FeedForwardSpec& spec)
      : spec_(*spec.experts), alone_(builder.shard.count == 1) {
    const int64_t hidden = builder.model.hidden;
    std::vector<StoredMatrix> routers{by_output(name + ".router", spec_.router, spec_.count, hidden, {0, spec_.count})};
    if (spec.width > 0) {
      shared_.emplace(builder, name + ".shared", spec);
      const StoredMatrix gate = by_output(name + ".shared_gate", spec_.shared_gate, 1, hidden, {0, 1});
      if (can_fuse(routers.front(), gate)) {
        routers.push_back(gate);
      } else {
        shared_gate_ = Projection(builder, {gate});
      }
    }
    router_ = Projection(builder, routers);
    router_rows_ = spec_.count + routers.size() - 1;
    first_score_ = shared_ ? hidden : 0;
    shared_score_ = first_score_ + (shared_gate_ ? round_up(spec_.count, 8) : spec_.count);
    table_width_ = round_up(shared_score_ + 1, 8);
    raise_to(builder.needs.query_width, table_width_ * sizeof(float) / size_of(builder.footprint.activation));
    load_experts(builder, name + ".experts");
  }

  void add_to(const Tensor& residual, const Tensor& x, const Pass& pass) const override {
    const Tensor table = pass.activations.queries.view(DType::f32, x.rows, table_width_);
    MixExperts op;
    op.x = x;
    op.scores = table.slice_columns(first_score_, spec_.count);
    op.chosen = spec_.chosen;
    op.normalize = spec_.normalize;
    op.gate_up = &gate_up_;
    op.down = &down_;
    op.hidden_scale = kHiddenScale;
    router_->run(pass, x, Epilogue::store, table.slice_columns(first_score_, router_rows_));
    if (shared_) {
      op.shared = table.slice_columns(0, x.columns);
      op.shared_score = table.slice_columns(shared_score_, 1);
      if (shared_gate_) shared_gate_->run(pass, x, Epilogue::store, op.shared_score);
      shared_->store_term(op.shared, x, pass);
    }
    add_terms(residual, pass, alone_, [&](Epilogue epilogue, const Tensor& out, float scale) {
      op.epilogue = epilogue;
      op.output_scale = scale;
      op.out = out;
      pass.run(op);
    });
  }

 private:
  void load_experts(Builder& builder, const std::string& name) {
    const int64_t hidden = builder.model.hidden, unit = unit_of(spec_, builder.shard.count);
    const Range share = share_of(spec_.width / unit, builder.shard).times(unit);
    const ProjectionSpec gate_up{spec_.gate_up, false, ""}, down{spec_.down, false, ""};
    gate_up_ = builder.weights.matrix({{by_output(name + ".gate", gate_up, spec_.width, hidden, share),
                                        by_output(name + ".up", gate_up, spec_.width, hidden, share)},
                                       Fusion::interleaved,
                                       spec_.count});
    const bool picked = splits_groups(spec_, builder.shard.count);
    down_ = builder.weights.matrix(
        {{by_input(builder, name + ".down", down, spec_.width, share, picked)}, Fusion::stacked, spec_.count});

    OpLimits& limits = builder.needs.limits;
    raise_to(limits.chosen_experts, spec_.chosen);
    raise_to(limits.expert_inputs, hidden);
    raise_to(limits.expert_width, share.count);
  }

  ExpertsSpec spec_;
  bool alone_;
  std::optional<FeedForward> shared_;
  std::optional<Projection> router_, shared_gate_;  // the second only if it cannot be the first's last row
  int64_t router_rows_;
  // Columns of an fp32 table, which holds the shared expert's term, the experts' scores, and the shared one's.
  int64_t first_score_, shared_score_, table_width_;
  Matrix gate_up_, down_;
};

}  // namespace

bool divides_among(const ExpertsSpec& spec, int ranks) { return spec.width / unit_of(spec, ranks) >= ranks; }

std::unique_ptr<Sublayer> build_experts(Builder& builder, const std::string& name, const FeedForwardSpec& spec) {
  return std::make_unique<Experts>(builder, name, spec);
}

}  // namespace turbo
