#pragma once

#include "support/tiny_model.h"

namespace turbo::test {

// The embedding of each of the tiles' tokens, in double precision. As in the models' own code, patches run across the
// tile after the class token, and are merged only at the end.
std::vector<std::vector<double>> naive_embeddings(TinyModel& model, const ImageShape& shape, const uint8_t* pixels);

}  // namespace turbo::test
