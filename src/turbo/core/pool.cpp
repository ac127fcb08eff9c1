#include "turbo/core/pool.h"

#include <algorithm>
#include <functional>

namespace turbo {

void keep_latest(std::vector<Moment>& moments, const Moment& moment) {
  for (Moment& known : moments) {
    if (known.stream != moment.stream) continue;
    known.tick = std::max(known.tick, moment.tick);
    return;
  }
  moments.push_back(moment);
}

Pool::~Pool() {
  for (const Span& segment : segments_) device_.release(memory_, segment.data, segment.bytes);
}

void Pool::grow(int64_t bytes) { give_back(take_new(bytes), bytes, {}); }

char* Pool::take(int64_t bytes, const Stream& stream) {
  const auto span = std::find_if(free_.begin(), free_.end(), [&](const Span& free) {
    return free.bytes >= bytes && std::all_of(free.last_uses.begin(), free.last_uses.end(),
                                              [&](const Moment& use) { return stream.follows(use); });
  });
  if (span == free_.end()) return nullptr;
  char* data = span->data;
  span->data += bytes;
  span->bytes -= bytes;
  if (span->bytes == 0) free_.erase(span);
  return data;
}

char* Pool::take_new(int64_t bytes) {
  segments_.push_back({static_cast<char*>(device_.allocate(memory_, bytes)), bytes, {}});
  return segments_.back().data;
}

void Pool::give_back(char* data, int64_t bytes, std::vector<Moment> last_uses) {
  const auto next =
      std::find_if(free_.begin(), free_.end(), [&](const Span& free) { return std::less<>()(data, free.data); });
  const auto span = free_.insert(next, {data, bytes, std::move(last_uses)});
  merge_with_next(span);
  if (span != free_.begin()) merge_with_next(std::prev(span));
}

void Pool::release(char* data) noexcept {
  const auto segment = std::find_if(segments_.begin(), segments_.end(), [&](const Span& s) { return s.data == data; });
  device_.release(memory_, data, segment->bytes);
  segments_.erase(segment);
}

int64_t Pool::bytes_held() const {
  int64_t bytes = 0;
  for (const Span& segment : segments_) bytes += segment.bytes;
  return bytes;
}

bool Pool::starts_segment(const char* data) const {
  return std::any_of(segments_.begin(), segments_.end(), [&](const Span& segment) { return segment.data == data; });
}

void Pool::merge_with_next(std::list<Span>::iterator span) {
  const auto next = std::next(span);
  if (next == free_.end() || span->data + span->bytes != next->data || starts_segment(next->data)) return;
  span->bytes += next->bytes;
  for (const Moment& use : next->last_uses) keep_latest(span->last_uses, use);
  free_.erase(next);
}

}  // namespace turbo
