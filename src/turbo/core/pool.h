#pragma once

#include <list>
#include <vector>

#include "turbo/core/stream.h"

namespace turbo {

// Cuts blocks from a device's segments of one kind of memory, first fit. A freed block remembers where in which
// stream it was freed, and goes only to a stream that follows that moment.
class Pool {
 public:
  Pool(Device& device, Memory memory) : device_(device), memory_(memory) {}
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  void grow(int64_t bytes);
  // Null if nothing fits.
  char* take(int64_t bytes, const Stream& stream);
  // A whole new segment, as one block.
  char* take_new(int64_t bytes);
  void give_back(char* data, int64_t bytes, std::vector<Moment> last_uses);
  // Returns a segment to the driver. `data` came from `take_new`, and no work on it is pending.
  void release(char* data) noexcept;

  int64_t bytes_held() const;

 private:
  struct Span {
    char* data;
    int64_t bytes;
    std::vector<Moment> last_uses;
  };

  bool starts_segment(const char* data) const;
  void merge_with_next(std::list<Span>::iterator span);

  Device& device_;
  Memory memory_;
  std::list<Span> segments_;
  std::list<Span> free_;  // by address
};

// Adds `moment` to a list that holds the latest one of each stream.
void keep_latest(std::vector<Moment>& moments, const Moment& moment);

}  // namespace turbo
