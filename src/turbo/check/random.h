#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "turbo/ops/sampling.h"

namespace turbo::check {

// Seeded by a case's name. The standard distributions differ from one library to the next, and these do not.
class Random {
 public:
  explicit Random(const std::string& seed) {
    for (const char letter : seed) state_ = mix_bits(state_ + letter);
  }

  uint64_t bits() { return mix_bits(state_ += 0x9e3779b97f4a7c15u); }
  int32_t below(int64_t limit) { return static_cast<int32_t>(bits() % limit); }
  float between(float low, float high) { return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24f; }

  // Uniform about 0, with this standard deviation.
  std::vector<float> values(int64_t count, float deviation = 1) {
    std::vector<float> result(count);
    for (float& value : result) value = deviation * std::sqrt(3.0f) * between(-1, 1);
    return result;
  }

  // 0 to count - 1, in any order.
  std::vector<int32_t> permutation(int32_t count) {
    std::vector<int32_t> result(count);
    for (int32_t i = 0; i < count; ++i) {
      result[i] = i;
      std::swap(result[i], result[below(i + 1)]);
    }
    return result;
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace turbo::check
