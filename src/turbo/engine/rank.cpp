#include "turbo/engine/rank.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"
#include "turbo/engine/device_model.h"

namespace turbo {
namespace {

bool likelier(const TokenLogprob& first, const TokenLogprob& second) {
  return first.logprob != second.logprob ? first.logprob > second.logprob : first.token < second.token;
}

// Moves steps to the device and their results back. Steps take turns with the staging buffers.
class Rank : public Executor {
 public:
  Rank(std::unique_ptr<Backend> backend, const Plan& plan, int token_limit)
      : backend_(std::move(backend)),
        allocator_(backend_->allocator()),
        stream_(backend_->stream()),
        guard_stream_(backend_->device(), "guards"),
        plan_(plan),
        token_limit_(token_limit),
        counts_staged_in_(plan.max_batch_size, -1) {}

  ~Rank() override {
    allocator_.seal();  // or, after a failed load with checks on, freeing the cache would touch all of it
    try {
      backend_->device().bind_thread();
      stream_.synchronize();
    } catch (const Error&) {
      // The device has faulted, and runs nothing more.
    }
  }

  // Apart from the constructor, so that a failure half-way ends in the destructor too.
  void load(const ModelSpec& spec, WeightSource& source) {
    model_.emplace(*backend_, spec, plan_, source);
    for (const Workspace::Staging& staging : model_->workspace().staging) {
      flights_.emplace_back(backend_->device(), staging);
    }
    model_->tune();
    warm_up(1);
    for (const int size : plan_.graph_sizes) {
      model_->capture(size);
      warm_up(size);  // the driver finishes building a graph at its first launch
    }
    allocator_.seal();
  }

  void launch(const Step& step) override {
    require(launched_ - finished_ < plan_.steps_in_flight, "step: ", plan_.steps_in_flight, " are in flight already");
    validate(step, plan_);
    backend_->device().bind_thread();
    const StepShape shape = StepShape::of(step);
    enqueue(step, step.sequences.empty() ? shape : model_->padded(shape));
  }

  StepResult finish() override {
    require(finished_ < launched_, "step: none is in flight");
    backend_->device().bind_thread();
    Flight& flight = flight_of(finished_++);
    flight.done.synchronize();
    if (allocator_.checking()) allocator_.verify_guards(guard_stream_);
    allocator_.use_on_host("finish", {"chosen", *flight.staging.chosen, Access::read});
    allocator_.use_on_host("finish", {"best", *flight.staging.best, Access::read});

    StepResult result;
    result.reserve(flight.placements.size());
    for (const Placement& placement : flight.placements) result.push_back(read_result(flight, placement));
    return result;
  }

 private:
  // What a step keeps until it is finished.
  struct Flight {
    Flight(Device& device, const Workspace::Staging& buffers) : staging(buffers), done(device) {}

    const Workspace::Staging& staging;
    Event done;
    std::vector<Placement> placements;
  };

  Flight& flight_of(int64_t step) { return flights_[step % flights_.size()]; }

  // A step of nothing but padding, which leaves the cache and the slots alone.
  void warm_up(int size) {
    enqueue({}, StepShape::decode(size));
    finish();
  }

  void enqueue(const Step& step, const StepShape& shape) {
    Flight& flight = flight_of(launched_);
    if (allocator_.checking()) {
      for (const int32_t page : step.freed_pages) model_->poison_page(page);
    }
    for (const StepSequence& sequence : step.sequences) {
      if (!sequence.history.empty()) upload_counts(sequence);
    }
    upload_tables(step, shape, flight);
    if (shape.sequences > 0) model_->run(shape);
    download_results(flight);
    for (size_t index = 0; index < step.sequences.size(); ++index) {
      const StepSequence& sequence = step.sequences[index];
      if (!sequence.logits) continue;
      model_->read_logits(flight.placements[index].first_token,
                          Tensor::host(sequence.logits, DType::f32, sequence.token_count(), plan_.limits.vocabulary));
    }
    stream_.record(flight.done);
    ++launched_;
  }

  void upload_counts(const StepSequence& sequence) {
    const Workspace& workspace = model_->workspace();
    // The slot may have changed hands while its last owner's row is still on its way.
    const int64_t last_upload = std::exchange(counts_staged_in_[sequence.slot], launched_);
    if (last_upload >= finished_) flight_of(last_upload).done.synchronize();
    const Tensor& staged = *workspace.staged_counts[sequence.slot];
    allocator_.use_on_host("launch", {"counts", staged, Access::write});
    write_counts(sequence, staged);
    copy(allocator_, workspace.counts->slice_rows(sequence.slot, 1), staged, stream_);
  }

  void upload_tables(const Step& step, const StepShape& shape, Flight& flight) {
    const Tensor& staged = *flight.staging.tables;
    allocator_.use_on_host("launch", {"tables", staged, Access::write});
    const int64_t used = write_tables(step, shape, staged, flight.placements);
    copy(allocator_, model_->workspace().tables->first_rows(used), staged.first_rows(used), stream_);
  }

  void download_results(const Flight& flight) {
    int chosen_rows = 0, best_rows = 0;
    for (const Placement& placement : flight.placements) {
      chosen_rows = std::max(chosen_rows, placement.sample_row + 1);
      if (placement.logprobs > 0) best_rows = std::max(best_rows, placement.sample_row + 1);
    }
    const Workspace& workspace = model_->workspace();
    copy(allocator_, flight.staging.chosen->first_rows(chosen_rows), workspace.chosen->first_rows(chosen_rows),
         stream_);
    copy(allocator_, flight.staging.best->first_rows(best_rows), workspace.best->first_rows(best_rows), stream_);
  }

  SequenceResult read_result(const Flight& flight, const Placement& placement) const {
    if (placement.sample_row == kPadding) return {};
    const TokenLogprob chosen = *flight.staging.chosen->row<TokenLogprob>(placement.sample_row);
    const bool failed = chosen.token == kNotFinite || chosen.token == kNothingAllowed;
    if (!failed) validate_sampled(chosen.token);
    SequenceResult result{{chosen}, {}};
    if (placement.logprobs == 0) return result;

    const TokenLogprob* row = flight.staging.best->row<TokenLogprob>(placement.sample_row);
    auto& best = result.best.emplace_back(row, row + (failed ? 0 : std::min(placement.logprobs, token_limit_)));
    for (const TokenLogprob& entry : best) validate_sampled(entry.token);
    std::sort(best.begin(), best.end(), likelier);
    return result;
  }

  void validate_sampled(int32_t token) const {
    require<DeviceError>(token >= 0 && token < token_limit_, "the device returned token id ", token,
                         ", but the vocabulary has ", token_limit_);
  }

  std::unique_ptr<Backend> backend_;  // first, so that it goes last
  Allocator& allocator_;
  Stream& stream_;
  Stream guard_stream_;  // always idle, so that reading guard bytes does not wait for the next step
  const Plan plan_;
  const int token_limit_;
  std::optional<DeviceModel> model_;
  std::deque<Flight> flights_;
  std::vector<int64_t> counts_staged_in_;  // for each slot, the last step that uploaded its counts
  int64_t launched_ = 0, finished_ = 0;    // steps
};

}  // namespace

std::unique_ptr<Executor> load_rank(std::unique_ptr<Backend> backend, const ModelSpec& spec, const Plan& plan,
                                    WeightSource& source) {
  backend->device().bind_thread();
  require(plan.tp == 1, "tp: tensor parallelism is not built yet, so expected 1, found ", plan.tp);
  require<OutOfMemoryError>(plan.fits, plan.refusal);
  auto rank = std::make_unique<Rank>(std::move(backend), plan, spec.token_limit);
  rank->load(spec, source);
  return rank;
}

}  // namespace turbo
