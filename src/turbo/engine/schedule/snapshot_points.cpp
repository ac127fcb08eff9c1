#include "turbo/engine/schedule/snapshot_points.h"

#include <algorithm>

#include "turbo/core/math.h"

namespace turbo {

SnapshotPoints::SnapshotPoints(const Job& job, const Plan& plan, int page_tokens) {
  if (plan.state_blocks == 0 || !plan.prefix_caching || job.logits.values) return;
  interval_ = round_up(plan.snapshot_interval, page_tokens);
  const int latest = static_cast<int>(job.prompt.size()) - 1;  // a prompt's last token is always run
  std::vector<int> wanted = job.snapshot_points.empty() ? std::vector{latest} : job.snapshot_points;
  wanted.insert(std::upper_bound(wanted.begin(), wanted.end(), job.tiles.end()), job.tiles.end());
  for (const int given : wanted) {
    const int point = std::min(given, latest) / page_tokens * page_tokens;
    if (point > last_named()) named_.push_back(point);
  }
}

int SnapshotPoints::after(int position) const {
  if (interval_ == 0) return kNever;
  int first = round_up(position + 1, interval_);
  const auto named = std::upper_bound(named_.begin(), named_.end(), position);
  if (named != named_.end()) first = std::min(first, *named);
  return fork_ > position ? std::min(first, fork_) : first;
}

std::optional<Worth> SnapshotPoints::worth_at(int position) const {
  if (after(position - 1) != position) return std::nullopt;
  if (std::binary_search(named_.begin(), named_.end(), position)) return Worth::named;
  return position == fork_ ? Worth::shared : Worth::spare;
}

}  // namespace turbo
