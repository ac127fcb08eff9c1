#include "turbo/models/vision_spec.h"

#include "turbo/core/error.h"

namespace turbo {

void validate(const VisionSpec& spec, const ImageShape& shape) {
  const int token = spec.patch * spec.merge;
  const auto found = [&shape] { return concat(", found ", shape.width, "x", shape.height); };
  require<RequestError>(shape.tiles >= 1, "expected at least one tile, found ", shape.tiles);
  if (spec.tile > 0 && (shape.height != spec.tile || shape.width != spec.tile)) {
    fail<RequestError>("expected tiles of ", spec.tile, "x", spec.tile, " pixels", found());
  }
  if (shape.height < token || shape.width < token || shape.height % token != 0 || shape.width % token != 0) {
    fail<RequestError>("expected sides that are positive multiples of ", token, " pixels", found());
  }
  const int64_t patches = int64_t{shape.height / spec.patch} * (shape.width / spec.patch);
  if (patches > kMaxPatches / shape.tiles) {
    fail<RequestError>("expected at most ", kMaxPatches, " patches", found(), " in ", shape.tiles, " tiles");
  }
}

}  // namespace turbo
