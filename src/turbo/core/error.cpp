#include "turbo/core/error.h"

#include <cmath>
#include <iomanip>

namespace turbo {

std::string format_bytes(int64_t bytes) {
  if (std::abs(bytes) < 1024) return concat(bytes, " bytes");
  double value = static_cast<double>(bytes);
  const char* unit = "";
  for (const char* larger : {" KiB", " MiB", " GiB", " TiB"}) {
    if (std::abs(value) < 1024) break;
    value /= 1024;
    unit = larger;
  }
  return concat(std::fixed, std::setprecision(2), value, unit);
}

}  // namespace turbo
