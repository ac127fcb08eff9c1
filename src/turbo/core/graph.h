#pragma once

#include <functional>
#include <vector>

#include "turbo/core/allocator.h"

namespace turbo {

// Work that is recorded once and replayed with one launch. Its buffers are checked at capture and at every replay.
class Graph {
 public:
  Graph(Allocator& allocator, Stream& stream, const std::function<void()>& enqueue);
  ~Graph() { allocator_.device().destroy_graph(handle_); }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void launch(Stream& stream) const;

 private:
  Allocator& allocator_;
  std::vector<Use> uses_;
  Device::Handle handle_ = nullptr;
};

}  // namespace turbo
