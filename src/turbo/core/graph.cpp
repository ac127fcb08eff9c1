#include "turbo/core/graph.h"

namespace turbo {

Graph::Graph(Allocator& allocator, Stream& stream, const std::function<void()>& enqueue) : allocator_(allocator) {
  allocator.log_uses(&uses_);
  try {
    handle_ = allocator.device().capture_graph(stream.handle(), enqueue);
  } catch (...) {
    allocator.log_uses(nullptr);
    throw;
  }
  allocator.log_uses(nullptr);
}

void Graph::launch(Stream& stream) const {
  allocator_.use("graph", uses_, stream);
  allocator_.device().launch_graph(handle_, stream.handle());
}

}  // namespace turbo
