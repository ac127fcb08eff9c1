#pragma once

#include <vector>

#include "engine/fake_device.h"
#include "turbo/engine/scheduler.h"

namespace turbo::test {

// A scheduler and a fake device, driven by hand. Requests are numbered from 0.
struct Rig {
  Rig(const Plan& given, int page_tokens)
      : plan(given), scheduler(plan, kFakeVocabulary, page_tokens), device(plan, page_tokens) {}

  RequestId add(const Request& request) {
    const auto id = static_cast<RequestId>(requests.size());
    requests.push_back(request);
    answers.emplace_back();
    scheduler.add(id, make_job(request, kFakeVocabulary, plan.session_len));
    collect();
    return id;
  }

  void cancel(RequestId id) {
    scheduler.cancel(id);
    collect();
  }

  std::optional<Step> launch() {
    std::optional<Step> step = scheduler.schedule();
    if (step) device.launch(*step);
    return step;
  }

  void commit() {
    scheduler.commit(device.finish());
    collect();
  }

  // One step, from start to end.
  Step step() {
    Step launched = launch().value();
    commit();
    return launched;
  }

  // As the forward loop does. Returns the steps.
  std::vector<Step> run() {
    std::vector<Step> steps;
    while (!scheduler.idle()) {
      if (std::optional<Step> launched = launch()) {
        steps.push_back(std::move(*launched));
      } else {
        commit();
      }
    }
    scheduler.audit();
    return steps;
  }

  Answer solo(RequestId id) const { return solo_answer(requests[id], plan.session_len); }

  void collect() {
    for (const Update& update : scheduler.take_updates()) answers[update.request].add(update);
  }

  Plan plan;
  Scheduler scheduler;
  FakeDevice device;
  std::vector<Request> requests;
  std::vector<Answer> answers;
};

}  // namespace turbo::test
