#include "turbo/models/vision.h"

#include <algorithm>
#include <cmath>

#include "turbo/models/feed_forward.h"

namespace turbo {
namespace {

// Norms of whole queries and keys need every head, and act-order scatters a rank's heads over all the groups.
Range heads_of(const VisionSpec& spec, Shard shard) {
  const auto cuts = [&](const VisionLayerSpec& layer) {
    return layer.o.column_order.empty() && spec.hidden / shard.count % column_unit(layer.o.format) == 0;
  };
  const bool cut =
      spec.heads % shard.count == 0 && !spec.qk_norm && std::all_of(spec.layers.begin(), spec.layers.end(), cuts);
  return share_of(spec.heads, cut ? shard : Shard{});
}

Range units_of(const VisionSpec& spec, Shard shard) {
  int64_t unit = 1;
  for (const VisionLayerSpec& layer : spec.layers) {
    raise_to(unit, layer.down.column_order.empty() ? column_unit(layer.down.format) : spec.width);
  }
  return share_of(spec.width / unit, spec.width / unit >= shard.count ? shard : Shard{}).times(unit);
}

StoredMatrix whole(std::string name, const ProjectionSpec& spec, int64_t rows, int64_t columns) {
  return by_output(std::move(name), spec, rows, columns, {0, rows});
}

std::string layer_name(size_t index) { return "vision.layers." + std::to_string(index); }

}  // namespace

// The rows of one piece, in each of the encoder's tables.
struct VisionEncoder::Place {
  Place(const Pass& in_pass, const VisionBuffers& in_buffers, const VisionWork& of_work, Range of_tiles, Range of_each)
      : pass(in_pass),
        buffers(in_buffers),
        work(of_work),
        tiles(of_tiles),
        first_row(static_cast<int>(tiles.first * work.grid().tile_rows() + of_each.first)),
        rows(tiles.count * of_each.count),
        residual(buffers.residual->slice_rows(first_row, rows)),
        normed(buffers.normed->slice_rows(first_row, rows)),
        qkv(buffers.qkv->slice_rows(first_row, rows)) {}

  Tensor inner(int64_t columns) const { return table_in(pass.activations.inner, rows, columns); }

  const Pass& pass;
  const VisionBuffers& buffers;
  const VisionWork& work;
  Range tiles;
  int first_row;
  int64_t rows;
  Tensor residual, normed, qkv;
};

VisionEncoder::VisionEncoder(Builder& builder)
    : spec_(*builder.model.vision),
      activation_(builder.footprint.activation),
      heads_(heads_of(spec_, builder.shard)),
      units_(units_of(spec_, builder.shard)) {
  WeightStore& weights = builder.weights;
  const int hidden = spec_.hidden;
  patch_embedding_ = Projection(
      builder, {whole("vision.patch_embedding", {spec_.patch_embedding, false, ""}, hidden, spec_.patch_columns())});
  positions_ = weights.columns_of("vision.positions", spec_.position_side * spec_.position_side, hidden, {{0, hidden}});
  if (spec_.class_token) class_token_ = weights.norm_weight("vision.class_token", hidden);
  if (!spec_.rope_frequencies.empty()) {
    rope_frequencies_ = weights.constant("vision rope frequencies", spec_.rope_frequencies);
  }
  while (layers_.size() < spec_.layers.size()) layers_.push_back(build_layer(builder, layers_.size()));
  build_projector(builder);
  raise_to(builder.needs.inner_width,
           std::max<int64_t>({spec_.patch_columns(), head_columns().count, units_.count, spec_.projector.width}));
}

VisionEncoder::Layer VisionEncoder::build_layer(Builder& builder, size_t index) const {
  WeightStore& weights = builder.weights;
  const VisionLayerSpec& spec = spec_.layers[index];
  const std::string name = layer_name(index);
  const int hidden = spec_.hidden;
  const auto vector_if = [&](bool stored, const std::string& tensor) {
    return stored ? weights.norm_weight(tensor, hidden) : Buffer{};
  };
  const auto norm = [&](Buffer gains, const std::string& stem) {
    return Norm{std::move(gains), weights.norm_weight(stem + ".weight", hidden),
                vector_if(!spec_.rms_norm, stem + ".bias"), spec_.norm_epsilon};
  };
  const auto heads = [&](const char* suffix, const ProjectionSpec& part) {
    return by_output(name + suffix, part, hidden, hidden, head_columns());
  };
  const auto term = [&](const char* suffix, const ProjectionSpec& part, int64_t columns, Range inputs) {
    const bool cut = inputs.count < columns;
    StoredMatrix matrix = whole(name + suffix, part, hidden, columns);
    matrix.cut = Cut::of_columns(matrix.shape, inputs, cut ? builder.shard : Shard{});
    matrix.bias_scale = kTermScale;
    return Term{{builder, {matrix}}, cut};
  };
  return {
      norm(vector_if(spec_.layer_scale && index > 0, layer_name(index - 1) + ".feed_forward.scale"),
           name + ".attention_norm"),
      {builder, {heads(".attention.q", spec.q), heads(".attention.k", spec.k), heads(".attention.v", spec.v)}},
      vector_if(spec_.qk_norm, name + ".attention.q_norm.weight"),
      vector_if(spec_.qk_norm, name + ".attention.k_norm.weight"),
      term(".attention.o", spec.o, hidden, head_columns()),
      norm(vector_if(spec_.layer_scale, name + ".attention.scale"), name + ".feed_forward_norm"),
      {builder, {by_output(name + ".feed_forward.up", spec.up, spec_.width, hidden, units_)}},
      term(".feed_forward.down", spec.down, spec_.width, units_),
  };
}

void VisionEncoder::build_projector(Builder& builder) {
  WeightStore& weights = builder.weights;
  const ProjectorSpec& spec = spec_.projector;
  const int merged = spec_.merged_width(), normed = spec.norm_merged ? merged : spec_.hidden;
  if (spec_.layer_scale) {
    const std::vector<Range> for_each_patch(normed / spec_.hidden, {0, spec_.hidden});
    projector_norm_.gains =
        weights.columns_of(layer_name(layers_.size() - 1) + ".feed_forward.scale", 1, spec_.hidden, for_each_patch);
  }
  projector_norm_.weight = weights.norm_weight("vision.projector.norm.weight", normed);
  projector_norm_.bias = weights.norm_weight("vision.projector.norm.bias", normed);
  projector_norm_.epsilon = spec.norm_epsilon;
  if (spec.width > 0) projector_up_ = Projection(builder, {whole("vision.projector.up", spec.up, spec.width, merged)});
  projector_down_ = Projection(
      builder, {whole("vision.projector.down", spec.down, builder.model.hidden, spec.width > 0 ? spec.width : merged)});
}

VisionBuffers VisionEncoder::allocate(int64_t rows, const Allocate& allocate) const {
  return {allocate("pixels", DType::u8, 1, rows * kColours * spec_.patch * spec_.patch),
          allocate("vision residual", DType::f32, rows, spec_.hidden),
          allocate("vision normed", activation_, rows, spec_.hidden),
          allocate("vision qkv", activation_, rows, 3 * head_columns().count)};
}

void VisionEncoder::run(const Pass& pass, const VisionBuffers& buffers, const VisionWork& work, Range pieces,
                        const Deliver& deliver) const {
  using Stage = VisionWork::Stage;
  const int merged = spec_.merge * spec_.merge;
  for (int64_t index = pieces.first; index < pieces.first + pieces.count; ++index) {
    const auto [stage, layer, tiles, rows] = work.piece(index);
    if (rows.count == 0) continue;
    switch (stage) {
      case Stage::cut: cut({pass, buffers, work, tiles, rows}); break;
      case Stage::prepare: prepare({pass, buffers, work, tiles, rows}, layers_[layer]); break;
      case Stage::attend: attend({pass, buffers, work, tiles, rows}, layers_[layer]); break;
      case Stage::project:
        // Class tokens lie between the tiles, and are left out.
        for (int64_t tile = tiles.first; tile < tiles.first + tiles.count; ++tile) {
          const Tensor embeddings = pass.activations.residual.first_rows(rows.count / merged);
          project({pass, buffers, work, {tile, 1}, rows}, embeddings);
          deliver({(tile * work.grid().patches() + rows.first) / merged, embeddings.rows}, embeddings);
        }
    }
  }
}

void VisionEncoder::cut(const Place& at) const {
  const ImageShape& shape = at.work.shape();
  CutPatches op;
  op.pixels = at.buffers.pixels->view(DType::u8, int64_t{shape.tiles} * shape.height, int64_t{shape.width} * kColours);
  op.grid = at.work.grid();
  op.patch = spec_.patch;
  op.first_row = at.first_row;
  for (int colour = 0; colour < kColours; ++colour) {
    op.gain[colour] = 1 / (255 * spec_.deviation[colour]);
    op.offset[colour] = -spec_.mean[colour] / spec_.deviation[colour];
  }
  op.positions = *positions_;
  op.side = spec_.position_side;
  op.class_token = *class_token_;
  op.patches = at.inner(spec_.patch_columns());
  op.residual = at.residual;
  at.pass.run(op);
  patch_embedding_->run(at.pass, op.patches, Epilogue::store, at.normed, kTermScale);
}

void VisionEncoder::prepare(const Place& at, const Layer& layer) const {
  const int64_t width = head_columns().count;
  layer.attention_norm.run(at.pass, at.residual, at.normed);
  layer.qkv.run(at.pass, at.normed, Epilogue::store, at.qkv);
  if (!spec_.qk_norm && spec_.rope_frequencies.empty()) return;
  at.pass.run(PatchRope{at.qkv.slice_columns(0, width), at.qkv.slice_columns(width, width),
                        static_cast<int>(heads_.count), *layer.q_norm, *layer.k_norm, spec_.norm_epsilon,
                        *rope_frequencies_, at.work.grid(), at.first_row});
}

void VisionEncoder::attend(const Place& at, const Layer& layer) const {
  const int64_t width = head_columns().count;
  const Range seen = at.tiles.times(at.work.grid().tile_rows());
  const Tensor tiles = at.buffers.qkv->slice_rows(seen.first, seen.count);
  const Tensor attended = at.inner(width), hidden = at.inner(units_.count);
  at.pass.run(PatchAttention{at.qkv.slice_columns(0, width), tiles.slice_columns(width, width),
                             tiles.slice_columns(2 * width, width), static_cast<int>(at.tiles.count),
                             static_cast<int>(heads_.count), 1 / std::sqrt(static_cast<float>(spec_.head_dim())),
                             attended});
  layer.o.run(at.pass, attended, 1, at.normed);
  layer.feed_forward_norm.run(at.pass, at.residual, at.normed);
  layer.up.run(at.pass, at.normed, spec_.tanh_gelu ? Epilogue::gelu_tanh : Epilogue::gelu, hidden, 1, kHiddenScale);
  layer.down.run(at.pass, hidden, kHiddenScale, at.normed);
}

void VisionEncoder::project(const Place& at, const Tensor& out) const {
  const int64_t norm_rows = spec_.projector.norm_merged ? out.rows : at.rows;
  const int64_t norm_width = at.residual.size() / norm_rows;
  projector_norm_.run(at.pass, table_in(at.residual, norm_rows, norm_width),
                      table_in(at.normed, norm_rows, norm_width));
  const Tensor tokens = table_in(at.normed, out.rows, spec_.merged_width());
  if (!projector_up_) return projector_down_->run(at.pass, tokens, Epilogue::store, out);
  const Tensor hidden = table_in(at.pass.activations.inner, out.rows, spec_.projector.width);
  projector_up_->run(at.pass, tokens, Epilogue::gelu, hidden, 1, kHiddenScale);
  projector_down_->run(at.pass, hidden, Epilogue::store, out, 1 / kHiddenScale);
}

void VisionEncoder::Norm::run(const Pass& pass, const Tensor& residual, const Tensor& x) const {
  pass.run(AddAndNorm{residual, x, 1 / kTermScale, *gains, *weight, *bias, epsilon});
}

void VisionEncoder::Term::run(const Pass& pass, const Tensor& x, float x_scale, const Tensor& term) const {
  projection.run(pass, x, Epilogue::store, term, kTermScale / x_scale);
  if (cut) pass.all_reduce(term);
}

}  // namespace turbo
