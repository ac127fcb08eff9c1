// The flags that make a refused model fit. Each suggestion has been planned.
#pragma once

#include "turbo/engine/plan/plan.h"

namespace turbo {

struct Advice {
  std::vector<std::string> flags;  // any one of these
  bool cramped = false;            // none leaves a useful context; if some do, the others are left out
};

Advice advise(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
              const std::vector<SmallerModel>& smaller);

}  // namespace turbo
