#include "turbo/engine/schedule/tile_scheduler.h"

#include <algorithm>

#include "turbo/core/error.h"

namespace turbo {
namespace {

int64_t cost_of(const VisionWork& work, Range pieces) {
  int64_t cost = 0;
  for (int64_t piece = 0; piece < pieces.count; ++piece) cost += work.cost(pieces.first + piece);
  return cost;
}

}  // namespace

TileScheduler::TileScheduler(const Plan& plan, int page_tokens)
    : plan_(plan),
      page_tokens_(page_tokens),
      store_(plan.images ? plan.images->stored_tokens / page_tokens : 0, page_tokens) {
  require(!plan.images || store_.blocks_for(plan.images->tile_tokens) <= store_.capacity(),
          "the plan leaves no room for the embeddings of a tile");
}

int64_t TileScheduler::schedule(const std::vector<Reader>& readers, int64_t budget, Encoding& encoding) {
  const Wants wants = wants_of(readers);
  drop_batch_unless_wanted(wants);
  if (wants.missing.empty()) return 0;
  const int64_t token_cost = plan_.images->token_cost;
  if (!batch_) start_batch(wants, budget * token_cost, encoding);

  const VisionWork& work = batch_->work;
  encoding.shape = work.shape();
  encoding.pieces = work.affordable(batch_->done, budget * token_cost);
  encoding.rows = batch_->rows;
  const int64_t cost = cost_of(work, encoding.pieces) / token_cost;
  if ((batch_->done += encoding.pieces.count) == work.pieces()) {
    encoded_tiles_ += encoding.shape.tiles;
    batch_.reset();
  }
  return cost;
}

int TileScheduler::ready_until(const Reader& reader, int end) const {
  const std::vector<TileSpan>& spans = reader.tiles->spans();
  for (size_t index = reader.tiles->first_from(reader.position); index < spans.size(); ++index) {
    if (!ready(spans[index], reader.position)) return std::clamp(spans[index].position, reader.position, end);
  }
  return end;
}

std::vector<EmbeddingRun> TileScheduler::read(const Reader& reader, int count) {
  const std::vector<TileSpan>& spans = reader.tiles->spans();
  const int start = reader.position, end = start + count;
  const int resumed_at = reader.tiles->end() / page_tokens_ * page_tokens_;  // by another question about these images
  std::vector<EmbeddingRun> runs;
  for (size_t index = reader.tiles->first_from(start); index < spans.size() && spans[index].position < end; ++index) {
    const TileSpan& span = spans[index];
    const int first = std::max(span.position, start);
    store_.locate(span.key, first - span.position, std::min(span.end(), end) - first, first - start, runs);
    store_.touch(span, resumed_at - span.position);
  }
  return runs;
}

bool TileScheduler::in_batch(const TileKey& key) const {
  return batch_ && std::find(batch_->keys.begin(), batch_->keys.end(), key) != batch_->keys.end();
}

// For a reader at that position.
bool TileScheduler::ready(const TileSpan& span, int position) const {
  return !in_batch(span.key) && store_.holds(span.key, std::max(position - span.position, 0));
}

TileScheduler::Wants TileScheduler::wants_of(const std::vector<Reader>& readers) const {
  Wants wants;
  std::set<TileKey> missing;
  int room = store_.capacity();
  for (const auto& [tiles, position] : readers) {
    for (size_t index = tiles->first_from(position); index < tiles->spans().size(); ++index) {
      const TileSpan& span = tiles->spans()[index];
      if (!wants.keys.count(span.key) && (room -= store_.blocks_for(span.tokens)) < 0) return wants;
      wants.keys.insert(span.key);
      if (!ready(span, position) && missing.insert(span.key).second) {
        wants.missing.push_back({span, tiles->pixels(index)});
      }
    }
  }
  return wants;
}

void TileScheduler::drop_batch_unless_wanted(const Wants& wants) {
  const auto under_way = [this](const Missing& tile) { return in_batch(tile.span.key); };
  if (!batch_ || std::any_of(wants.missing.begin(), wants.missing.end(), under_way)) return;
  for (const TileKey& key : batch_->keys) store_.erase(key);
  batch_.reset();
}

// The first missing tile, and as many of those next to it as have its size and can be finished in this step.
void TileScheduler::start_batch(const Wants& wants, int64_t multiply_adds, Encoding& encoding) {
  const ImagePlan& images = *plan_.images;
  const TileSpan& first = wants.missing.front().span;
  const VisionWork alone(images.encoder, {1, first.key.height, first.key.width}, plan_.limits.tokens);
  const int64_t affordable = multiply_adds / cost_of(alone, {0, alone.pieces()});
  const int most = std::clamp<int64_t>(affordable, 1, images.batch_tokens / first.tokens);

  std::vector<TileKey> keys;
  std::vector<EmbeddingRun> rows;
  for (const auto& [span, pixels] : wants.missing) {
    const int count = static_cast<int>(keys.size());
    if (count == most || span.key.height != first.key.height || span.key.width != first.key.width) break;
    store_.insert(span, wants.keys);
    store_.locate(span.key, 0, span.tokens, count * span.tokens, rows);
    keys.push_back(span.key);
    encoding.pixels.push_back(pixels);
  }
  const ImageShape shape{static_cast<int>(keys.size()), first.key.height, first.key.width};
  batch_.emplace(Batch{std::move(keys), {images.encoder, shape, plan_.limits.tokens}, std::move(rows)});
}

}  // namespace turbo
