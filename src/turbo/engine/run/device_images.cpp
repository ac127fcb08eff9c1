#include "turbo/engine/run/device_images.h"

#include <algorithm>
#include <cmath>

#include "turbo/core/error.h"
#include "turbo/core/transfer.h"

namespace turbo {
namespace {

void validate(const std::vector<EmbeddingRun>& runs, int64_t tokens, const ImagePlan& images) {
  for (const auto [token, row, count] : runs) {
    require(count > 0 && token >= 0 && token <= tokens - count && row >= 0 && row <= images.stored_tokens - count,
            "step: ", count, " embeddings from token ", token, " and row ", row, " leave ", tokens, " tokens or ",
            images.stored_tokens, " rows");
  }
}

void validate(const Encoding& encoding, const Plan& plan) {
  const ImagePlan& images = *plan.images;
  const ImageShape& shape = encoding.shape;
  validate(images.encoder, shape);
  const int64_t tokens = int64_t{shape.tiles} * tokens_per_tile(images.encoder, shape);
  require(tokens <= images.batch_tokens, "step: expected at most ", images.batch_tokens, " tokens to encode, found ",
          tokens);
  const int64_t pieces = VisionWork(images.encoder, shape, plan.limits.tokens).pieces();
  const auto [first, count] = encoding.pieces;
  require(first >= 0 && first <= pieces - count, "step: the encoder has ", pieces, " pieces, and no ", count, " from ",
          first);
  const auto fits = [&shape](const auto& tile) {
    return static_cast<int64_t>(tile->values.size()) == int64_t{shape.height} * shape.width * kColours;
  };
  require(static_cast<int>(encoding.pixels.size()) == (first == 0 ? shape.tiles : 0) &&
              std::all_of(encoding.pixels.begin(), encoding.pixels.end(), fits),
          "step: expected the pixels of every tile, with the first piece only");
  validate(encoding.rows, tokens, images);
}

}  // namespace

void validate_images(const Step& step, const Plan& plan) {
  const auto has_images = [](const StepSequence& sequence) { return !sequence.embeddings.empty(); };
  if (!step.encoding && std::none_of(step.sequences.begin(), step.sequences.end(), has_images)) return;
  require(plan.images.has_value(), "step: it has images, and the plan has no encoder");
  if (step.encoding) validate(step.encoding, plan);
  for (const StepSequence& sequence : step.sequences) {
    validate(sequence.embeddings, sequence.tokens.size(), *plan.images);
  }
}

void DeviceImages::encode(const Pass& pass, const Encoding& encoding, const Tensor& staged) const {
  if (!encoding.pixels.empty()) upload(encoding, staged);
  const auto store = [&](Range tokens, const Tensor& embeddings) {
    for (const EmbeddingRun& run : encoding.rows) {
      const int64_t first = std::max<int64_t>(run.token, tokens.first);
      const int64_t count = std::min<int64_t>(run.token + run.count, tokens.first + tokens.count) - first;
      if (count <= 0) continue;
      copy(backend_.allocator(), workspace_.embeddings->slice_rows(run.row + first - run.token, count),
           embeddings.slice_rows(first - tokens.first, count), backend_.stream());
    }
  };
  const VisionWork work(plan_.images->encoder, encoding.shape, plan_.limits.tokens);
  encoder_.run(pass, workspace_.vision, work, encoding.pieces, store);
}

void DeviceImages::rehearse(const Pass& pass) const {
  const ImagePlan& images = *plan_.images;
  const int side = static_cast<int>(std::sqrt(images.tile_tokens)) * images.token_side();
  const VisionWork work(images.encoder, {images.batch_tokens / images.tile_tokens, side, side}, plan_.limits.tokens);
  encoder_.run(pass, workspace_.vision, work, {0, work.pieces()}, [](Range, const Tensor&) {});
}

void DeviceImages::splice(const std::vector<EmbeddingRun>& runs, const Tensor& residual) const {
  for (const auto [token, row, count] : runs) {
    copy(backend_.allocator(), residual.slice_rows(token, count), workspace_.embeddings->slice_rows(row, count),
         backend_.stream());
  }
}

void DeviceImages::upload(const Encoding& encoding, const Tensor& staged) const {
  backend_.allocator().use_on_host("launch", {"pixels", staged, Access::write});
  uint8_t* end = staged.as<uint8_t>();
  for (const auto& tile : encoding.pixels) end = std::copy(tile->values.begin(), tile->values.end(), end);
  const int64_t bytes = end - staged.as<uint8_t>();
  copy(backend_.allocator(), workspace_.vision.pixels->view(DType::u8, 1, bytes), staged.view(DType::u8, 1, bytes),
       backend_.stream());
}

}  // namespace turbo
