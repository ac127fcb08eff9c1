#include "turbo/engine/run/team.h"

#include <chrono>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"
#include "turbo/engine/run/crew.h"
#include "turbo/engine/run/kernel_check.h"
#include "turbo/engine/run/rank.h"
#include "turbo/engine/run/shared_source.h"

namespace turbo {
namespace {

// Works in rounds, in each of which every rank does the same thing on its own thread.
//
// Ranks that share a card deadlock if one waits for the whole card (as it does to allocate, free, build a graph or copy
// plain host memory) while another is in a collective that the first has yet to join. So a round either enqueues
// collectives or does such things, never both. Between rounds, every collective has been joined by all or aborted.
class Team : public Stage {
 public:
  Team(Devices devices, const Plan& plan, int stage, int token_limit)
      : devices_(std::move(devices)),
        group_(devices_.group.get()),
        plan_(plan),
        stage_(stage),
        token_limit_(token_limit),
        crew_(plan.tp),
        ranks_(plan.tp) {}

  ~Team() override {
    const Group::Watch watch = watch_for_stall("closing");
    ranks_.clear();
  }

  void start(const ModelSpec& spec, WeightSource& source) {
    check_kernels(spec);
    load(spec, source);
    tune();
    warm_up({});
    for (const GraphShape shape : plan_.graphs()) {
      prepare([shape](Rank& rank) { rank.model().capture(shape); });
      warm_up(shape);  // the driver finishes building a graph at its first launch
    }
    for (const auto& backend : devices_.backends) backend->allocator().seal();
  }

  void launch(const Step& step) override { enqueue(step, {}); }

  StepResult finish() override {
    require(leader().steps_in_flight() > 0, "step: none is in flight");
    StepResult result;
    step_round([&](int rank) {
      StepResult own = ranks_[rank]->finish();
      if (rank == 0) result = std::move(own);
    });
    return result;
  }

  StepResult run(const Step& step, Relay& relay) override {
    enqueue(step, relay);
    StepResult result = finish();
    leader().hand_over(relay);
    return result;
  }

  std::string abandon() override {
    if (!group_) return "";
    std::string laggard = group_->laggard();
    group_->abort("the step was abandoned");
    return laggard;
  }

 private:
  using Work = std::function<void(int rank)>;

  Rank& leader() { return *ranks_.front(); }
  Backend& backend(int rank) { return *devices_.backends[rank]; }

  void check_kernels(const ModelSpec& spec) {
    round([&](size_t rank) {
      if (rank >= devices_.subjects.size()) return;
      const check::Subject& subject = devices_.subjects[rank];
      check::require_cases(subject, start_up_cases(spec, plan_, subject.kind));
    });
  }

  void load(const ModelSpec& spec, WeightSource& source) {
    if (!group_) return round([&](int) { load_rank(0, spec, source); });
    SharedSource shared(source, *group_);
    round([&](int rank) {
      SharedSource::Reader reader(shared, rank);
      load_rank(rank, spec, reader);
    });
  }

  void load_rank(int rank, const ModelSpec& spec, WeightSource& source) {
    ranks_[rank].emplace(backend(rank), group_ ? &group_->at(rank) : nullptr, plan_, token_limit_, stage_);
    ranks_[rank]->load(spec, source);
    backend(rank).stream().synchronize();
  }

  // Ranks that share a card would spoil one another's timings. In turns, the first one's results serve the others.
  void tune() {
    for (int turn = 0; turn < (devices_.share_a_card ? plan_.tp : 1); ++turn) {
      prepare([&](Rank& rank) {
        if (!devices_.share_a_card || &rank == &*ranks_[turn]) rank.model().tune();
      });
    }
  }

  void warm_up(GraphShape shape) {
    const Group::Watch watch = watch_for_stall("warming up");
    round([&](int rank) { ranks_[rank]->warm_up(shape); });
  }

  // A round that runs no collective, and leaves the devices idle.
  void prepare(const std::function<void(Rank&)>& work) {
    const Group::Watch watch = watch_for_stall("preparing the kernels");
    round([&](int rank) {
      work(*ranks_[rank]);
      backend(rank).stream().synchronize();
    });
  }

  void enqueue(const Step& step, const Relay& relay) {
    require(leader().steps_in_flight() < plan_.steps_in_flight, "step: ", plan_.steps_in_flight,
            " are in flight already");
    validate(step, plan_, token_limit_);
    validate_images(step, plan_);
    step_round([&](int rank) { ranks_[rank]->launch(step, relay); });
    for (size_t index = 0; index < step.sequences.size(); ++index) {
      const StepSequence& sequence = step.sequences[index];
      if (!sequence.logits || !leader().model().is_last()) continue;
      read_logits(leader().placements()[index].first_token,
                  Tensor::host(sequence.logits, DType::f32, sequence.token_count(), plan_.limits.vocabulary));
    }
  }

  // Of some tokens of the step that was launched last.
  void read_logits(int first_token, const Tensor& target) {
    for (int64_t done = 0; done < target.rows; done += plan_.max_batch_size) {
      const int64_t count = std::min<int64_t>(plan_.max_batch_size, target.rows - done);
      step_round([&](int rank) { ranks_[rank]->model().run_head({first_token + done, count}); });
      step_round([&](int rank) {
        if (rank != 0) return;
        const Tensor logits = leader().model().workspace().logits->first_rows(count);
        backend(0).stream().synchronize();  // so that a stalled copy holds none of the driver's locks
        copy(backend(0).allocator(), target.slice_rows(done, count), logits, backend(0).stream());
      });
    }
  }

  // For the work around the steps, which the engine watches itself. A short step_timeout must not cut off tuning.
  Group::Watch watch_for_stall(const char* what) {
    return group_ ? group_->watch(what, std::chrono::minutes(10)) : nullptr;
  }

  // A failure names its rank. What an aborted step has computed is garbage, and may itself have made a rank throw.
  void step_round(const Work& work) {
    try {
      round(work);
    } catch (...) {
      if (group_) group_->check();
      throw;
    }
  }

  // The first rank to throw aborts the group, which releases the others. Its exception is thrown when all have ended.
  void round(const Work& work) {
    std::mutex mutex;
    std::exception_ptr first;
    crew_.run([&](int rank) {
      try {
        backend(rank).device().bind_thread();
        work(rank);
      } catch (const std::exception& error) {
        {
          const std::lock_guard lock(mutex);
          if (first) return;
          first = std::current_exception();
        }
        if (group_) group_->abort(concat("rank ", rank, ": ", error.what()));
      }
    });
    if (first) std::rethrow_exception(first);
    if (group_) group_->check();
  }

  Devices devices_;  // first, so that it goes after the ranks and their graphs
  Group* group_;
  const Plan plan_;
  const int stage_, token_limit_;
  Crew crew_;
  std::vector<std::optional<Rank>> ranks_;
};

}  // namespace

Devices::~Devices() {
  group.reset();
  for (std::unique_ptr<Backend>& backend : backends) {
    try {
      backend->device().bind_thread();
    } catch (const Error&) {
      // The device has faulted, and what the host holds for it must still go.
    }
    backend.reset();
  }
}

std::unique_ptr<Stage> load_team(Devices devices, const ModelSpec& spec, const Plan& plan, WeightSource& source,
                                 int stage) {
  const int connected = devices.group ? devices.group->size() : 1;
  require(static_cast<int>(devices.backends.size()) == plan.tp && connected == plan.tp, "tp: the plan is for ", plan.tp,
          " ranks, but ", devices.backends.size(), " are open and ", connected, " connected");
  require<OutOfMemoryError>(plan.fits, plan.refusal);
  require((plan.drafts.source == DraftSource::mtp) == spec.mtp.has_value(),
          "the plan and the model disagree about an MTP head");
  require(plan.images.has_value() == spec.vision.has_value(), "the plan and the model disagree about a vision encoder");
  auto team = std::make_unique<Team>(std::move(devices), plan, stage, spec.token_limit);
  team->start(spec, source);
  return team;
}

}  // namespace turbo
