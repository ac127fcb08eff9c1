#include "turbo/engine/run/pipeline.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "turbo/core/error.h"

namespace turbo {
namespace {

// A step goes: launch, each stage's thread, finish. It belongs to one of those at a time, and passes on under the lock.
class Pipeline : public Executor {
 public:
  Pipeline(std::vector<std::unique_ptr<Stage>> stages, const Plan& plan, bool in_turns)
      : stages_(std::move(stages)),
        in_turns_(in_turns),
        flights_(plan.steps_in_flight),
        sampled_in_(plan.max_batch_size, -1),
        stations_(stages_.size() + 1) {}

  // A stage ends the step that it is in, and begins no other.
  ~Pipeline() override {
    stop("the pipeline was closed");
    for (std::thread& thread : threads_) thread.join();
  }

  void start() {
    for (size_t stage = 0; stage < stages_.size(); ++stage) threads_.emplace_back(&Pipeline::serve, this, stage);
  }

  void launch(const Step& step) override {
    require(launched_ - finished_ < static_cast<int64_t>(flights_.size()), "step: ", flights_.size(),
            " are in flight already");
    for (const StepSequence& sequence : step.sequences) {
      int64_t& sampled_in = sampled_in_.at(sequence.slot);
      require(!sequence.tokens.empty() || sampled_in < finished_, "step: the next token of slot ", sequence.slot,
              " has not left the last stage");
      if (sequence.sampling) sampled_in = launched_;
    }
    flight_of(launched_++) = {step, {{}, slots_}, {}};
    pass_to(0);
  }

  StepResult finish() override {
    require(finished_ < launched_, "step: none is in flight");
    if (!await(stages_.size(), finished_)) throw DeviceError(*why_stopped_);
    Flight flight = std::move(flight_of(finished_++));
    slots_ = std::move(flight.relay.slots);
    return std::move(flight.result);
  }

  std::string abandon() override {
    const size_t hung = stage_of_oldest_step();
    stop("the step was abandoned");
    std::string cause;
    for (size_t stage = 0; stage < stages_.size(); ++stage) {
      const std::string own = stages_[stage]->abandon();
      if (stage == hung) cause = concat(" in stage ", stage, own);
    }
    return cause;
  }

 private:
  struct Flight {
    Step step;
    Relay relay;
    StepResult result;
  };

  // Where steps wait for a stage; or, after the last, for `finish`.
  struct Station {
    int64_t arrived = 0;
    std::condition_variable changed;
  };

  Flight& flight_of(int64_t step) { return flights_[step % flights_.size()]; }

  void serve(size_t stage) {
    pthread_setname_np(pthread_self(), "turbo stage");
    try {
      for (int64_t step = 0; await(stage, step); ++step) {
        Flight& flight = flight_of(step);
        const auto turn = in_turns_ ? std::unique_lock(turn_) : std::unique_lock<std::mutex>();
        flight.result = stages_[stage]->run(flight.step, flight.relay);
        pass_to(stage + 1);
      }
    } catch (const std::exception& error) {
      stop(concat("stage ", stage, ": ", error.what()));
    }
  }

  void pass_to(size_t station) {
    std::unique_lock lock(mutex_);
    ++stations_[station].arrived;
    lock.unlock();
    stations_[station].changed.notify_one();
  }

  // False if the pipeline has stopped.
  bool await(size_t station, int64_t step) {
    std::unique_lock lock(mutex_);
    stations_[station].changed.wait(lock, [&] { return why_stopped_ || stations_[station].arrived > step; });
    return !why_stopped_;
  }

  void stop(std::string why) {
    const std::lock_guard lock(mutex_);
    if (!why_stopped_) why_stopped_ = std::move(why);
    for (Station& station : stations_) station.changed.notify_one();
  }

  size_t stage_of_oldest_step() {
    const std::lock_guard lock(mutex_);
    size_t stage = stages_.size() - 1;
    while (stage > 0 && stations_[stage].arrived == stations_.back().arrived) --stage;
    return stage;
  }

  const std::vector<std::unique_ptr<Stage>> stages_;
  const bool in_turns_;
  std::mutex turn_;
  std::vector<Flight> flights_;
  std::vector<std::thread> threads_;

  // These belong to the thread that launches and finishes.
  int64_t launched_ = 0, finished_ = 0;
  std::vector<int64_t> sampled_in_;  // for each slot, the last step that sampled for it
  std::vector<SlotState> slots_;     // after the last step that was finished

  std::mutex mutex_;  // guards this group, and is never held during a step
  std::vector<Station> stations_;
  std::optional<std::string> why_stopped_;  // constant once it is set
};

}  // namespace

std::unique_ptr<Executor> make_pipeline(std::vector<std::unique_ptr<Stage>> stages, const Plan& plan, bool in_turns) {
  auto pipeline = std::make_unique<Pipeline>(std::move(stages), plan, in_turns);
  pipeline->start();
  return pipeline;
}

std::unique_ptr<Executor> load_pipeline(std::vector<Devices> stages, const ModelSpec& spec, const Plan& plan,
                                        WeightSource& source) {
  require<OutOfMemoryError>(plan.fits, plan.refusal);
  require(static_cast<int>(stages.size()) == plan.pp(), "pp: the plan is for ", plan.pp(), " stages, but ",
          stages.size(), " are open");
  // A stage that copies plain host memory may wait for its whole card. That must not be while another stage's
  // collective, on the same card, has been joined by only some of its ranks (team.cpp).
  const bool in_turns =
      plan.tp > 1 && std::any_of(stages.begin(), stages.end(), [](const Devices& own) { return own.share_a_card; });
  std::vector<std::unique_ptr<Stage>> teams;
  for (int stage = 0; stage < plan.pp(); ++stage) {
    teams.push_back(load_team(std::move(stages[stage]), spec, plan, source, stage));
  }
  if (teams.size() == 1) return std::move(teams.front());
  return make_pipeline(std::move(teams), plan, in_turns);
}

}  // namespace turbo
