#include "turbo/check/copy.h"

#include "turbo/check/compare.h"
#include "turbo/check/random.h"

namespace turbo::check {

std::string name_of(const CopyCase& spec) { return concat(spec.copies, "_blocks_of_", spec.columns); }

// A CUDA block moves 2,048 values at a time, and a row of its grid 131,072, as does a task of the CPU.
std::vector<CopyCase> copy_cases() { return {{1, 8}, {300, 24}, {5, 2040}, {3, 2048}, {4, 2056}, {2, 131080}}; }

CopyCheck::CopyCheck(const CopyCase& spec) : columns_(spec.columns) {
  Random random(name_of(spec));
  const std::vector<int32_t> blocks = random.permutation(2 * spec.copies + 1);
  for (int i = 0; i < spec.copies; ++i) copies_.push_back({blocks[spec.copies + i - (i % 3 == 2)], blocks[i]});
  pool_.resize(blocks.size() * columns_);
  for (uint16_t& value : pool_) value = static_cast<uint16_t>(random.bits());
  expected_ = compute(*open_reference(limits()));
}

std::vector<uint16_t> CopyCheck::compute(Backend& backend) const {
  Rig rig(backend);
  const Tensor pool = rig.blank("pool", DType::f16, pool_.size() / columns_, columns_);
  rig.write(pool, pool_);
  rig.run(CopyBlocks{pool, rig.records("copies", copies_)});
  return rig.read<uint16_t>(pool);
}

double CopyCheck::run(Backend& backend) const {
  compare_exactly("pool", compute(backend), expected_);
  return 0;
}

}  // namespace turbo::check
