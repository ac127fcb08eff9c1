// The oracle for a rank: the model's arithmetic written out in double, with no ops, pages, fusion or rounding.
#pragma once

#include <vector>

#include "support/tiny_model.h"

namespace turbo::test {

// [tokens, vocabulary].
std::vector<double> naive_logits(TinyModel& model, const std::vector<int32_t>& tokens);

}  // namespace turbo::test
