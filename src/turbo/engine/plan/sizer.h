// The arithmetic of the plan, for one split of the layers and one place for the embedding.
#pragma once

#include "turbo/engine/plan/census.h"
#include "turbo/engine/plan/lowering.h"
#include "turbo/engine/plan/split.h"

namespace turbo {

class Sizer {
 public:
  Sizer(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device, const Census& census,
        const Split& split, bool embedding_on_host);

  // Lowers the settings that were left out until it fits. If it cannot fit, the plan has the sizes of the last attempt,
  // and its refusal gives the cause.
  Plan fit() const;
  // With nothing lowered, whether that fits or not.
  Plan wanted_plan() const;

  // The pages that a stage would hold with other layers, if all else were as in `plan`. Below 0, the bytes that it
  // lacks. It refers to this Sizer.
  StageMeasure capacity(const Plan& plan) const;
  // One session and its state. A long session that the plan chose also leaves room for its snapshots.
  int64_t needed_pages(int session_len) const;

 private:
  struct RankRoom {
    int64_t free_bytes, device_bytes;  // before and after gpu_memory
    bool drives_display;
  };

  RankRoom room_of(int rank) const;
  int64_t margin(const RankRoom& room, int64_t driver_bytes) const;
  int64_t working_bytes(const MemoryUse& use) const;
  int64_t spare_bytes(const MemoryUse& use) const;
  int64_t allowance(const StagePlan& stage) const;
  double pages_in(const StagePlan& stage) const;
  int64_t page_limit() const;
  int64_t useful_pages(const Choice& choice) const;
  int useful_chunk(const Choice& choice) const;
  int64_t loading_peak() const;
  bool can_load() const;

  Choice wanted() const;
  Choice first_choice() const;
  std::string beyond_limits(const Choice& choice) const;
  Plan size(const Choice& choice) const;
  void size_workspace(const Plan& plan, int index, StagePlan& stage) const;
  const StagePlan& tightest(const Plan& plan) const;

  std::vector<std::string> notes(const Plan& plan) const;
  std::string shortage(const Plan& plan) const;

  const ModelSpec& spec_;
  const Settings& settings_;
  const DeviceDescription& device_;
  const Census& census_;
  bool card_;
  int64_t host_bytes_;
  Plan fixed_;  // all that no Choice changes
};

}  // namespace turbo
