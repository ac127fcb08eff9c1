#include "turbo/engine/run/rank.h"

#include <algorithm>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"

namespace turbo {
namespace {

bool likelier(const TokenLogprob& first, const TokenLogprob& second) {
  return first.logprob != second.logprob ? first.logprob > second.logprob : first.token < second.token;
}

// With their tokens numbered as in the batch.
std::vector<EmbeddingRun> embeddings_of(const Step& step, const std::vector<Placement>& placements) {
  std::vector<EmbeddingRun> runs;
  for (size_t index = 0; index < step.sequences.size(); ++index) {
    for (const auto [token, row, count] : step.sequences[index].embeddings) {
      runs.push_back({placements[index].first_token + token, row, count});
    }
  }
  return runs;
}

}  // namespace

Rank::Rank(Backend& backend, Communicator* communicator, const Plan& plan, int token_limit, int stage)
    : backend_(backend),
      communicator_(communicator),
      stage_(stage),
      leads_(!communicator || communicator->rank() == 0),
      samples_(leads_ && stage + 1 == plan.pp()),
      allocator_(backend.allocator()),
      stream_(backend.stream()),
      guard_stream_(backend.device(), "guards"),
      plan_(plan),
      token_limit_(token_limit),
      counts_staged_in_(plan.max_batch_size, -1) {}

Rank::~Rank() {
  allocator_.seal();  // or, after a failed load with checks on, freeing the cache would touch all of it
  try {
    backend_.device().bind_thread();
    stream_.synchronize();
  } catch (const Error&) {
    // The device has faulted, and runs nothing more.
  }
}

void Rank::load(const ModelSpec& spec, WeightSource& source) {
  model_.emplace(backend_, communicator_, spec, plan_, stage_, source);
  for (const Workspace::Staging& staging : model_->workspace().staging)
    flights_.emplace_back(backend_.device(), staging);
}

void Rank::warm_up(GraphShape shape) {
  enqueue({}, StepShape::decode(shape.size, shape.width), {});
  flight_of(finished_++).done.synchronize();
}

void Rank::launch(const Step& step, const Relay& relay) {
  const StepShape shape = StepShape::of(step);
  enqueue(step, step.sequences.empty() ? shape : model_->padded(shape), relay);
}

StepResult Rank::finish() {
  Flight& flight = flight_of(finished_++);
  flight.done.synchronize();
  if (allocator_.checking()) allocator_.verify_guards(guard_stream_);
  if (!samples_) return {};
  allocator_.use_on_host("finish", {"chosen", *flight.staging.chosen, Access::read});
  allocator_.use_on_host("finish", {"best", *flight.staging.best, Access::read});

  StepResult result;
  result.reserve(flight.placements.size());
  for (const Placement& placement : flight.placements) result.push_back(read_result(flight, placement));
  return result;
}

void Rank::hand_over(Relay& relay) {
  const Flight& flight = flight_of(finished_ - 1);
  const Tensor& staged = samples_ ? *flight.staging.slots : *flight.staging.residual;
  allocator_.use_on_host("hand over", {"relay", staged, Access::read});
  if (samples_) {
    relay.slots.assign(staged.as<SlotState>(), staged.as<SlotState>() + staged.rows);
  } else {
    relay.residual = Tensor::host(staged.data, DType::f32, flight.tokens, staged.columns);
  }
}

void Rank::enqueue(const Step& step, const StepShape& shape, const Relay& relay) {
  Flight& flight = flight_of(launched_);
  flight.tokens = shape.tokens;
  upload_relay(relay, flight);
  if (allocator_.checking()) {
    for (const int32_t page : step.freed_pages) model_->poison_page(page);
  }
  for (const StepSequence& sequence : step.sequences) {
    if (samples_ && !sequence.history.empty()) upload_counts(sequence);
  }
  upload_tables(step, shape, flight);
  if (samples_) upload_masks(step, flight);
  upload_copies(step, flight);
  const int64_t restores = step.restores.size(), saves = step.saves.size();
  model_->copy_blocks({0, restores});
  if (step.encoding && model_->is_first()) model_->encode(step.encoding, *flight.staging.pixels);
  if (shape.sequences > 0) model_->run(shape, embeddings_of(step, flight.placements));
  model_->copy_blocks({restores, saves});
  if (samples_) download_results(flight);
  if (step.rounds > 0 && model_->is_last()) model_->draft(shape, step.sequences.size(), step.rounds);
  if (samples_) download_slots(flight);
  if (leads_ && !samples_) download_residual(flight);
  stream_.record(flight.done);
  ++launched_;
}

void Rank::upload_relay(const Relay& relay, const Flight& flight) {
  const Workspace& workspace = model_->workspace();
  if (!model_->is_first()) {
    const Tensor residual = workspace.residual->first_rows(flight.tokens);
    // Another back end's memory is plain host memory to this one, so the copy is waited for. Warming up has none.
    relay.residual ? copy(allocator_, residual, relay.residual, stream_) : fill(allocator_, residual, 0, stream_);
  }
  if (model_->is_last() || relay.slots.empty()) return;
  const Tensor& staged = *flight.staging.slots;
  allocator_.use_on_host("launch", {"slots", staged, Access::write});
  std::copy(relay.slots.begin(), relay.slots.end(), staged.as<SlotState>());
  copy(allocator_, *workspace.slots, staged, stream_);
}

void Rank::upload_counts(const StepSequence& sequence) {
  const Workspace& workspace = model_->workspace();
  // The slot may have changed hands while its last owner's row is still on its way.
  const int64_t last_upload = std::exchange(counts_staged_in_[sequence.slot], launched_);
  if (last_upload >= finished_) flight_of(last_upload).done.synchronize();
  const Tensor& staged = *workspace.staged_counts[sequence.slot];
  allocator_.use_on_host("launch", {"counts", staged, Access::write});
  write_counts(sequence, staged);
  copy(allocator_, workspace.counts->slice_rows(sequence.slot, 1), staged, stream_);
}

void Rank::upload_tables(const Step& step, const StepShape& shape, Flight& flight) {
  const Tensor& staged = *flight.staging.tables;
  allocator_.use_on_host("launch", {"tables", staged, Access::write});
  const int64_t used = write_tables(step, shape, plan_, staged, flight.placements);
  copy(allocator_, model_->workspace().tables->first_rows(used), staged.first_rows(used), stream_);
}

void Rank::upload_copies(const Step& step, const Flight& flight) {
  const int64_t rows = step.restores.size() + step.saves.size();
  if (rows == 0) return;
  const Tensor staged = flight.staging.copies->first_rows(rows);
  allocator_.use_on_host("launch", {"copies", staged, Access::write});
  BlockCopy* const saves = std::copy(step.restores.begin(), step.restores.end(), staged.as<BlockCopy>());
  std::copy(step.saves.begin(), step.saves.end(), saves);
  copy(allocator_, model_->workspace().copies->first_rows(rows), staged, stream_);
}

void Rank::upload_masks(const Step& step, const Flight& flight) {
  int rows = 0;
  for (const StepSequence& sequence : step.sequences) rows += sequence.masks.size();
  if (rows == 0) return;
  const Tensor staged = flight.staging.masks->view(DType::i32, rows, mask_words(token_limit_));
  allocator_.use_on_host("launch", {"masks", staged, Access::write});
  for (size_t index = 0; index < step.sequences.size(); ++index) {
    int row = flight.placements[index].mask_row;
    for (const TokenMask& mask : step.sequences[index].masks)
      std::copy(mask.begin(), mask.end(), staged.row<uint32_t>(row++));
  }
  copy(allocator_, model_->workspace().masks->view(DType::i32, rows, staged.columns), staged, stream_);
}

void Rank::download_results(const Flight& flight) {
  int chosen_rows = 0, best_rows = 0;
  for (const Placement& placement : flight.placements) {
    chosen_rows = std::max(chosen_rows, placement.sample_row + placement.samples);
    if (placement.logprobs > 0) best_rows = std::max(best_rows, placement.sample_row + placement.samples);
  }
  const Workspace& workspace = model_->workspace();
  copy(allocator_, flight.staging.chosen->first_rows(chosen_rows), workspace.chosen->first_rows(chosen_rows), stream_);
  copy(allocator_, flight.staging.best->first_rows(best_rows), workspace.best->first_rows(best_rows), stream_);
}

// For the earlier stages, and for the drafts that guides are told of.
void Rank::download_slots(const Flight& flight) {
  const auto reports = [](const Placement& placement) { return placement.reported_drafts > 0; };
  if (model_->is_first() && std::none_of(flight.placements.begin(), flight.placements.end(), reports)) return;
  copy(allocator_, *flight.staging.slots, *model_->workspace().slots, stream_);
}

void Rank::download_residual(const Flight& flight) {
  copy(allocator_, flight.staging.residual->first_rows(flight.tokens),
       model_->workspace().residual->first_rows(flight.tokens), stream_);
}

SequenceResult Rank::read_result(const Flight& flight, const Placement& placement) const {
  SequenceResult result;
  for (int row = placement.sample_row; row < placement.sample_row + placement.samples; ++row) {
    const TokenLogprob chosen = *flight.staging.chosen->row<TokenLogprob>(row);
    if (chosen.token == kRejected && row > placement.sample_row) break;
    result.tokens.push_back(chosen);
    if (placement.logprobs == 0) continue;
    const TokenLogprob* first = flight.staging.best->row<TokenLogprob>(row);
    auto& best =
        result.best.emplace_back(first, first + (chosen.token < 0 ? 0 : std::min(placement.logprobs, token_limit_)));
    std::sort(best.begin(), best.end(), likelier);
  }
  if (placement.reported_drafts > 0) {
    allocator_.use_on_host("finish", {"slots", *flight.staging.slots, Access::read});
    const int32_t* drafts = flight.staging.slots->row<SlotState>(placement.slot)->drafts;
    result.drafts.assign(drafts, drafts + placement.reported_drafts);
  }
  return result;
}

}  // namespace turbo
