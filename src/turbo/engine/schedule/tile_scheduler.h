// Decides what the vision encoder does in each step, and where its embeddings wait. Integers only.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "turbo/cache/embedding_store.h"
#include "turbo/engine/plan/plan.h"
#include "turbo/engine/step.h"

namespace turbo {

// Nothing is reserved for a request, so there is nothing to give back when it ends or is preempted. At each step, the
// tiles that prompts have yet to read are wanted, the oldest prompt's first, for as far as the table holds them all.
// Only those are encoded, and only others are evicted. The oldest prompt's next tile always fits, so it always goes on.
class TileScheduler {
 public:
  // A prompt that is being prefilled.
  struct Reader {
    const PromptTiles* tiles;
    int position;  // of its next token
  };

  // The plan must outlive it.
  TileScheduler(const Plan& plan, int page_tokens);

  // Fills in a step's encoding, and returns its cost. That is within `budget`, unless one piece alone costs more.
  // Both are in prompt tokens. Readers come oldest first, and the step must be launched if it has an encoding.
  int64_t schedule(const std::vector<Reader>& readers, int64_t budget, Encoding& encoding);
  // The first position, up to `end`, whose embedding is not there once this step's encoding has run.
  int ready_until(const Reader& reader, int end) const;
  // StepSequence::embeddings for a reader's next tokens, which are ready.
  std::vector<EmbeddingRun> read(const Reader& reader, int count);

  int64_t encoded_tiles() const { return encoded_tiles_; }
  void audit() const { store_.audit(); }

 private:
  struct Missing {
    TileSpan span;
    std::shared_ptr<const Pixels> pixels;
  };

  struct Wants {
    std::set<TileKey> keys;
    std::vector<Missing> missing;  // of those, in order, each once
  };

  // What the encoder's buffers hold. Its tiles have their rows already.
  struct Batch {
    std::vector<TileKey> keys;
    VisionWork work;
    std::vector<EmbeddingRun> rows;
    int64_t done = 0;  // pieces
  };

  bool in_batch(const TileKey& key) const;
  bool ready(const TileSpan& span, int position) const;
  Wants wants_of(const std::vector<Reader>& readers) const;
  void drop_batch_unless_wanted(const Wants& wants);
  void start_batch(const Wants& wants, int64_t multiply_adds, Encoding& encoding);

  const Plan& plan_;
  int page_tokens_;
  EmbeddingStore store_;
  std::optional<Batch> batch_;
  int64_t encoded_tiles_ = 0;
};

}  // namespace turbo
