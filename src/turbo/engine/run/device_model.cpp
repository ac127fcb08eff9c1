#include "turbo/engine/run/device_model.h"

#include "turbo/core/transfer.h"
#include "turbo/models/weight_loader.h"

namespace turbo {
namespace {

// Guard bytes are not planned. Without room for them, the last buffers would fall out of their pool.
constexpr int64_t kRoomForGuards = 4 * kMiB;

Decoder load_decoder(Backend& backend, Shard shard, const ModelSpec& spec, const Plan& plan, const StagePlan& stage,
                     WeightSource& source) {
  Allocator& allocator = backend.allocator();
  const int64_t guards = allocator.checking() ? kRoomForGuards : 0;
  allocator.reserve(stage.weights_bytes + stage.workspace_bytes + guards);
  const int64_t pinned = stage.host_embedding_bytes + (shard.rank == 0 ? stage.staging_bytes : 0);
  if (pinned > 0) allocator.reserve(pinned + guards, Memory::pinned);
  backend.prepare(plan.limits);
  WeightLoader loader(backend, source, stage.host_embedding_bytes > 0 ? Memory::pinned : Memory::device);
  return {spec, shard, backend.footprint(), loader, plan.kv_bits, plan.drafts.most, stage.layers};
}

Workspace allocate_workspace(Backend& backend, int rank, const Plan& plan, const Decoder& decoder) {
  return {plan, rank, decoder, backend.footprint().activation,
          [&](const std::string& name, DType dtype, int64_t rows, int64_t columns, Memory memory) {
            return backend.allocator().allocate(name, dtype, rows, columns, backend.stream(), memory);
          }};
}

}  // namespace

DeviceModel::DeviceModel(Backend& backend, Communicator* communicator, const ModelSpec& spec, const Plan& plan,
                         int stage, WeightSource& source)
    : backend_(backend),
      communicator_(communicator),
      shard_{communicator ? communicator->rank() : 0, plan.tp},
      plan_(plan),
      token_limit_(spec.token_limit),
      decoder_(load_decoder(backend, shard_, spec, plan, plan.stages.at(stage), source)),
      workspace_(allocate_workspace(backend, shard_.rank, plan, decoder_)),
      cache_(backend.allocator().allocate("cache", DType::f16, plan.pages,
                                          block_elements(decoder_.needs(), plan.state_blocks), backend.stream())),
      pass_{[&backend](const Op& op) { backend.run(op, backend.stream()); },
            [this](const Tensor& values) { communicator_->all_reduce(values, backend_.stream()); },
            {},
            *cache_,
            workspace_.activations()} {
  Allocator& allocator = backend.allocator();
  if (decoder_.vision()) images_.emplace(backend, *decoder_.vision(), plan, workspace_);
  fill(allocator, *workspace_.slots, 0, backend.stream());
  // A CPU's pool costs nothing until it is touched.
  if (allocator.checking() && backend.kind() == BackendKind::cuda) fill(allocator, *cache_, kPoison, backend.stream());
}

void DeviceModel::tune() {
  std::vector<Linear> products;
  const auto collect = [&products](const Op& op) {
    if (const auto* linear = std::get_if<Linear>(&op)) products.push_back(*linear);
  };
  const StepShape largest{1, plan_.step_tokens, 0, 0, plan_.step_tokens};
  Pass pass{collect, [](const Tensor&) {}, batch_of({*workspace_.tables, largest, plan_}, largest), *cache_,
            workspace_.activations()};
  const int64_t samples = plan_.limits.sequences;
  const Tensor states = decoder_.forward(pass);
  if (is_last()) decoder_.head(pass, states.first_rows(samples), {}, own_logits(samples));
  if (is_last() && plan_.drafts.source == DraftSource::mtp) {
    decoder_.remember_for_drafts(pass, pass.batch.token_ids);
    pass.batch.token_ids = pass.batch.token_ids.first_rows(samples);
    decoder_.draft(pass, own_logits(samples));
  }
  if (images_) images_->rehearse(pass);
  backend_.tune(products);
}

void DeviceModel::capture(GraphShape shape) {
  graphs_.try_emplace({shape.width, shape.size}, backend_.allocator(), backend_.stream(),
                      [&] { enqueue(StepShape::decode(shape.size, shape.width)); });
}

StepShape DeviceModel::padded(const StepShape& shape) const {
  if (shape.decoding < shape.sequences) return shape;
  for (const auto& [key, graph] : graphs_) {
    const auto [width, size] = key;
    if (width >= shape.width && size >= shape.sequences) return StepShape::decode(size, width);
  }
  return shape;
}

void DeviceModel::run(const StepShape& shape, const std::vector<EmbeddingRun>& embeddings) {
  const auto graph = graphs_.find({shape.width, shape.sequences});
  if (graph != graphs_.end() && shape == StepShape::decode(shape.sequences, shape.width) && embeddings.empty()) {
    graph->second.launch(backend_.stream());
  } else {
    enqueue(shape, embeddings);
  }
}

// A round has few kernels, which the host enqueues while the step before them runs. So rounds need no graphs.
void DeviceModel::draft(const StepShape& shape, int count, int rounds) {
  const StepTables tables(*workspace_.tables, shape, plan_);
  pass_.batch = batch_of(tables, StepShape::decode(count));
  pass_.batch.sequences = tables.rounds.sequences.first_rows(count);
  pass_.batch.token_ids = tables.rounds.token_ids.first_rows(count);
  if (tables.rope_shifts) pass_.batch.rope_shifts = tables.rounds.rope_shifts.first_rows(count);
  decoder_.begin_drafts(pass_, tables.last_tokens.first_rows(count));
  for (int round = 0; round < rounds; ++round) {
    pass_.run(BeginStep{pass_.batch, *workspace_.slots, round});
    decoder_.draft(pass_, own_logits(count));
    pass_.run(sample(tables.rounds.sample_rows.first_rows(count), tables.biases, round));
  }
}

void DeviceModel::run_head(Range tokens) {
  decoder_.head(pass_, workspace_.residual->slice_rows(tokens.first, tokens.count), {}, own_logits(tokens.count));
  gather_logits(tokens.count);
}

void DeviceModel::copy_blocks(Range copies) {
  if (copies.count > 0) pass_.run(CopyBlocks{*cache_, workspace_.copies->slice_rows(copies.first, copies.count)});
}

void DeviceModel::poison_page(int page) {
  fill(backend_.allocator(), cache_->slice_rows(page, 1), kPoison, backend_.stream());
}

Batch DeviceModel::batch_of(const StepTables& tables, const StepShape& shape) const {
  return {tables.sequences,
          tables.pages,
          tables.token_ids,
          workspace_.positions->first_rows(shape.tokens),
          workspace_.cache_rows->first_rows(shape.tokens),
          shape.decoding,
          shape.longest,
          tables.states,
          tables.rope_shifts,
          shape.width};
}

void DeviceModel::enqueue(const StepShape& shape, const std::vector<EmbeddingRun>& embeddings) {
  const StepTables tables(*workspace_.tables, shape, plan_);
  pass_.batch = batch_of(tables, shape);
  pass_.run(BeginStep{pass_.batch, *workspace_.slots});
  const Tensor states = decoder_.forward(pass_, [&](const Tensor& residual) {
    if (images_) images_->splice(embeddings, residual);
  });
  if (!is_last()) return;
  if (shape.samples > 0) {
    decoder_.head(pass_, states, tables.sampled_tokens, own_logits(shape.samples));
    Accept accept = sample(tables.sample_rows, tables.biases, kNoRound);
    accept.next_ids = tables.next_ids;
    accept.last_tokens = tables.last_tokens;
    pass_.run(accept);
  }
  if (tables.next_ids) decoder_.remember_for_drafts(pass_, tables.next_ids);
}

Accept DeviceModel::sample(const Tensor& rows, const Tensor& biases, int round) {
  const Batch& batch = pass_.batch;
  const Tensor chosen = workspace_.chosen->first_rows(rows.rows);
  gather_logits(rows.rows);
  if (shard_.rank == 0) {
    const Tensor masks = workspace_.masks->view(DType::i32, rows.rows, mask_words(token_limit_));
    pass_.run(Sample{workspace_.logits->first_rows(rows.rows), token_limit_, rows, biases, masks, batch.sequences,
                     *workspace_.slots, *workspace_.counts, chosen, workspace_.best->first_rows(rows.rows),
                     batch.token_ids, round});
  }
  if (communicator_) communicator_->broadcast(chosen, backend_.stream());
  return {rows, chosen, batch.sequences, batch.token_ids, *workspace_.slots, *workspace_.counts, {}, {}, round};
}

Tensor DeviceModel::own_logits(int64_t rows) const {
  if (!communicator_) return workspace_.logits->first_rows(rows);
  return workspace_.logit_shares->first_rows(rows).slice_columns(0, share_of(plan_.limits.vocabulary, shard_).count);
}

void DeviceModel::gather_logits(int64_t rows) {
  if (!communicator_) return;
  const Tensor& shares = *workspace_.logit_shares;
  const Tensor all = shard_.rank == 0 ? shares.first_rows(shard_.count * rows) : Tensor{};
  communicator_->gather(shares.first_rows(rows), all, backend_.stream());
  if (!all) return;
  for (int rank = 0; rank < shard_.count; ++rank) {
    const Range tokens = share_of(plan_.limits.vocabulary, {rank, shard_.count});
    pass_.run(Scale{all.slice_rows(rank * rows, rows).slice_columns(0, tokens.count), 1, false,
                    workspace_.logits->first_rows(rows).slice_columns(tokens.first, tokens.count)});
  }
}

}  // namespace turbo
