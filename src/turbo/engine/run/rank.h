// A rank: one device with its share of the model.
#pragma once

#include <deque>
#include <optional>

#include "turbo/engine/run/device_model.h"
#include "turbo/engine/run/stage.h"

namespace turbo {

// Moves steps to the device and their results back. Steps take turns with the staging buffers.
// Its callers have bound their thread to the device. The back end, the communicator and the plan must outlive it.
class Rank {
 public:
  // A lone rank has no communicator.
  Rank(Backend& backend, Communicator* communicator, const Plan& plan, int token_limit, int stage = 0);
  ~Rank();  // waits for its work

  // Apart from the constructor, so that a failure half-way ends in the destructor too.
  void load(const ModelSpec& spec, WeightSource& source);
  DeviceModel& model() { return *model_; }
  // Runs a step of nothing but padding, which leaves the cache and the slots alone.
  void warm_up(GraphShape shape);

  int64_t steps_in_flight() const { return launched_ - finished_; }
  // The step is valid, and fewer than the plan allows are in flight.
  void launch(const Step& step, const Relay& relay = {});
  // Where each sequence of the step that was launched last lies in its batch.
  const std::vector<Placement>& placements() { return flight_of(launched_ - 1).placements; }
  // Waits for the oldest step. Only rank 0 of the last stage has results.
  StepResult finish();
  // For rank 0 in a pipeline: what the step that was finished last leaves for the other stages.
  void hand_over(Relay& relay);

 private:
  // What a step keeps until it is finished.
  struct Flight {
    Flight(Device& device, const Workspace::Staging& buffers) : staging(buffers), done(device) {}

    const Workspace::Staging& staging;
    Event done;
    std::vector<Placement> placements;
    int tokens = 0;  // padding included
  };

  Flight& flight_of(int64_t step) { return flights_[step % flights_.size()]; }
  void enqueue(const Step& step, const StepShape& shape, const Relay& relay);
  void upload_relay(const Relay& relay, const Flight& flight);
  void upload_counts(const StepSequence& sequence);
  void upload_tables(const Step& step, const StepShape& shape, Flight& flight);
  void upload_copies(const Step& step, const Flight& flight);
  void upload_masks(const Step& step, const Flight& flight);
  void download_results(const Flight& flight);
  void download_slots(const Flight& flight);
  void download_residual(const Flight& flight);
  SequenceResult read_result(const Flight& flight, const Placement& placement) const;

  Backend& backend_;
  Communicator* communicator_;
  const int stage_;
  const bool leads_, samples_;  // it is rank 0; and that of the last stage
  Allocator& allocator_;
  Stream& stream_;
  Stream guard_stream_;  // always idle, so that reading guard bytes does not wait for the next step
  const Plan& plan_;
  const int token_limit_;
  std::optional<DeviceModel> model_;
  std::deque<Flight> flights_;
  std::vector<int64_t> counts_staged_in_;  // for each slot, the last step that uploaded its counts
  int64_t launched_ = 0, finished_ = 0;    // steps
};

}  // namespace turbo
