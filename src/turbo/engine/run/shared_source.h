#pragma once

#include <vector>

#include "turbo/ops/communicator.h"
#include "turbo/weights/source.h"

namespace turbo {

// Lets a group's ranks load together, asking for the same tensors in the same order. Rank 0's thread reads each once,
// and that thread alone releases it, at the first read after all ranks have let go.
class SharedSource {
 public:
  class Reader : public WeightSource {
   public:
    Reader(SharedSource& shared, int rank) : shared_(shared), rank_(rank) {}
    HostTensor read(const std::string& name) override;

   private:
    SharedSource& shared_;
    int rank_;
  };

  SharedSource(WeightSource& source, Group& group) : source_(source), group_(group) {}

 private:
  WeightSource& source_;
  Group& group_;
  std::vector<std::shared_ptr<HostTensor>> held_;
  std::string newest_;  // the name of the last of those
};

}  // namespace turbo
