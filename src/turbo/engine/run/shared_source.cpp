#include "turbo/engine/run/shared_source.h"

#include <algorithm>

#include "turbo/core/error.h"

namespace turbo {

HostTensor SharedSource::Reader::read(const std::string& name) {
  auto& held = shared_.held_;
  shared_.group_.barrier();
  if (rank_ == 0) {
    const auto unused = [](const auto& tensor) { return tensor.use_count() == 1; };
    held.erase(std::remove_if(held.begin(), held.end(), unused), held.end());
    held.push_back(std::make_shared<HostTensor>(shared_.source_.read(name)));
    shared_.newest_ = name;
  }
  shared_.group_.barrier();
  require(name == shared_.newest_, "rank ", rank_, " asked for ", name, ", but rank 0 for ", shared_.newest_);
  return {held.back()->tensor, held.back()};
}

}  // namespace turbo
