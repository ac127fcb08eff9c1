// Cutting the layers into a run for each stage of a pipeline. Every stage gets at least one.
#pragma once

#include <functional>
#include <vector>

#include "turbo/weights/slice.h"

namespace turbo {

using Split = std::vector<Range>;

// What a stage would come to, if it had those layers.
using StageMeasure = std::function<double(int stage, Range layers)>;

// The one whose smallest `pages` is largest.
Split roomiest_split(int layers, int stages, const StageMeasure& pages);

// The one whose times are nearest to equal. It has an infinite time only if every split has.
Split evenest_split(int layers, int stages, const StageMeasure& time);

}  // namespace turbo
