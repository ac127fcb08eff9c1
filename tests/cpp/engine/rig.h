#pragma once

#include <map>
#include <set>
#include <vector>

#include "engine/fake_device.h"
#include "turbo/engine/schedule/scheduler.h"

namespace turbo::test {

// A scheduler and a fake device, driven by hand. Requests are numbered from 0.
struct Rig {
  Rig(const Plan& given, int page_tokens)
      : plan(given), scheduler(plan, kFakeVocabulary, page_tokens), device(plan, page_tokens) {}

  RequestId add(const Request& request, bool with_guide = false) {
    const auto id = static_cast<RequestId>(requests.size());
    requests.push_back(request);
    answers.emplace_back();
    Job job = make_job(request, kFakeVocabulary, plan.session_len, plan.images);
    job.guided = with_guide;
    guided.push_back(with_guide);
    if (with_guide) owed_masks.insert(id);
    scheduler.add(id, std::move(job));
    collect();
    return id;
  }

  void cancel(RequestId id) {
    scheduler.cancel(id);
    collect();
  }

  void allow(RequestId id) {
    owed_masks.erase(id);
    std::vector<int32_t> tokens = answers[id].tokens;
    std::vector<TokenMask> masks = {{fake_mask(requests[id], tokens)}};
    for (const int32_t draft : offered[id]) {
      if (draft >= kFakeVocabulary.token_limit || !allows(masks.back().data(), draft)) break;
      tokens.push_back(draft);
      masks.push_back({fake_mask(requests[id], tokens)});
    }
    scheduler.allow(id, masks);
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

  // As the forward loop does, with masks that come as late as they can. Returns the steps.
  std::vector<Step> run() {
    std::vector<Step> steps;
    while (!scheduler.idle()) {
      if (std::optional<Step> launched = launch()) {
        steps.push_back(std::move(*launched));
      } else if (scheduler.steps_in_flight() > 0) {
        commit();
      } else {
        allow(*owed_masks.begin());
      }
    }
    scheduler.audit();
    return steps;
  }

  Answer solo(RequestId id) const { return solo_answer(requests[id], plan.session_len, guided[id]); }

  void collect() {
    for (const Update& update : scheduler.take_updates()) {
      answers[update.request].add(update);
      offered[update.request] = update.drafts;
      if (guided[update.request]) owed_masks.insert(update.request);
      if (update.finish_reason) owed_masks.erase(update.request);
    }
  }

  Plan plan;
  Scheduler scheduler;
  FakeDevice device;
  std::vector<Request> requests;
  std::vector<Answer> answers;
  std::vector<bool> guided;
  std::set<RequestId> owed_masks;
  std::map<RequestId, std::vector<int32_t>> offered;  // drafts, to its guide
};

}  // namespace turbo::test
