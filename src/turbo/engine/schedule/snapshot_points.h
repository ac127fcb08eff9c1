// Where one sequence's recurrent state is worth a snapshot.
#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "turbo/cache/state_store.h"
#include "turbo/engine/plan/plan.h"
#include "turbo/engine/request.h"

namespace turbo {

// A point is a number of tokens. Points are rounded down to whole pages, since only those are in the prefix index.
class SnapshotPoints {
 public:
  static constexpr int kNever = std::numeric_limits<int>::max();

  SnapshotPoints() = default;
  // There are none unless the model has a state, and the job's prefixes are cached.
  SnapshotPoints(const Job& job, const Plan& plan, int page_tokens);

  // The first that is later than `position`, or kNever.
  int after(int position) const;
  // Empty if `position` is not a point.
  std::optional<Worth> worth_at(int position) const;

  // Those that the request gave, or else the end of its prompt, and the end of its last image, ascending.
  // The next turn should resume at the last.
  const std::vector<int>& named() const { return named_; }
  int last_named() const { return named_.empty() ? 0 : named_.back(); }
  // Up to here, an earlier prompt was the same.
  void set_fork(int position) { fork_ = position; }

 private:
  std::vector<int> named_;
  int fork_ = 0;
  int interval_ = 0;  // 0 for no points at all
};

}  // namespace turbo
