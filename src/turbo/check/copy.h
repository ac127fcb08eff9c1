#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

struct CopyCase {
  int copies = 0;   // some of which share a source
  int columns = 0;  // fp16 values in a block
};

std::string name_of(const CopyCase& spec);
std::vector<CopyCase> copy_cases();

class CopyCheck {
 public:
  explicit CopyCheck(const CopyCase& spec);

  OpLimits limits() const { return {1, 1, 1}; }
  double run(Backend& backend) const;

 private:
  std::vector<uint16_t> compute(Backend& backend) const;

  int columns_;
  std::vector<BlockCopy> copies_;
  std::vector<uint16_t> pool_, expected_;  // any bits, NaN included
};

}  // namespace turbo::check
