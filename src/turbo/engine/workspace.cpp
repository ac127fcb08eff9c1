#include "turbo/engine/workspace.h"

#include "turbo/engine/step_tables.h"

namespace turbo {

Workspace::Workspace(const Plan& plan, int rank, const Decoder& decoder, DType activation, const Allocate& allocate) {
  const Needs& needs = decoder.needs();
  const int64_t tokens = plan.limits.tokens, vocabulary = plan.limits.vocabulary;
  const int64_t sequences = plan.max_batch_size, samples = plan.limits.sequences;
  const int64_t table_values = StepTables::capacity(plan);
  constexpr int64_t kChosenColumns = kRecordColumns<TokenLogprob>, kBestColumns = kMaxLogprobs * kChosenColumns;

  residual = allocate("residual", DType::f32, tokens, needs.hidden, Memory::device);
  normed = allocate("normed", activation, tokens, needs.hidden, Memory::device);
  inner = allocate("inner", activation, tokens, needs.inner_width, Memory::device);
  queries = allocate("queries", activation, tokens, needs.query_width, Memory::device);
  gathered = allocate("gathered", activation, tokens, needs.gathered_width, Memory::device);
  if (needs.drafting_width > 0)
    drafting = allocate("drafting", DType::f32, tokens, needs.drafting_width, Memory::device);
  tables = allocate("tables", DType::i32, table_values, 1, Memory::device);
  positions = allocate("positions", DType::i32, tokens, 1, Memory::device);
  cache_rows = allocate("cache rows", DType::i32, tokens, 1, Memory::device);
  slots = allocate("slots", DType::i32, sequences, kRecordColumns<SlotState>, Memory::device);
  if (decoder.is_last()) chosen = allocate("chosen", DType::i32, samples, kChosenColumns, Memory::device);
  if (decoder.is_last() && plan.tp > 1) {
    logit_shares =
        allocate("logit shares", DType::f32, samples * (rank == 0 ? plan.tp : 1), needs.logit_columns, Memory::device);
  }
  for (int step = 0; step < plan.steps_in_flight; ++step) {
    staging.emplace_back().tables = allocate("staged tables", DType::i32, table_values, 1, Memory::pinned);
  }
  if (const int64_t rows = 2 * sequences * plan.state_blocks; rows > 0) {
    copies = allocate("copies", DType::i32, rows, kRecordColumns<BlockCopy>, Memory::device);
    for (Staging& step : staging) {
      step.copies = allocate("staged copies", DType::i32, rows, kRecordColumns<BlockCopy>, Memory::pinned);
    }
  }
  if (const std::optional<ImagePlan>& images = plan.images; images && decoder.is_first()) {
    const auto own = [&](const std::string& name, DType dtype, int64_t rows, int64_t columns) {
      encoder_bytes += pooled_bytes(rows * columns * size_of(dtype));
      return allocate(name, dtype, rows, columns, Memory::device);
    };
    vision = decoder.vision()->allocate(images->batch_rows(), own);
    embeddings = own("embeddings", DType::f32, images->stored_tokens, needs.hidden);
    const int64_t bytes = int64_t{images->batch_tokens} * images->token_side() * images->token_side() * kColours;
    for (Staging& step : staging) step.pixels = allocate("staged pixels", DType::u8, 1, bytes, Memory::pinned);
  }
  // They come down with an MTP head's drafts, or from a pipeline's last stage, and go up to its other stages.
  if (!decoder.is_last() || (rank == 0 && (!decoder.is_first() || plan.drafts.source == DraftSource::mtp))) {
    for (Staging& step : staging) {
      step.slots = allocate("staged slots", DType::i32, sequences, kRecordColumns<SlotState>, Memory::pinned);
    }
  }
  if (rank != 0) return;
  if (!decoder.is_last()) {
    for (Staging& step : staging) {
      step.residual = allocate("staged residual", DType::f32, plan.step_tokens, needs.hidden, Memory::pinned);
    }
    return;
  }

  logits = allocate("logits", DType::f32, samples, vocabulary, Memory::device);
  masks = allocate("masks", DType::i32, samples, mask_words(vocabulary), Memory::device);
  counts = allocate("counts", DType::u16, sequences, vocabulary, Memory::device);
  best = allocate("best", DType::i32, samples, kBestColumns, Memory::device);
  for (Staging& step : staging) {
    step.masks = allocate("staged masks", DType::i32, samples, mask_words(vocabulary), Memory::pinned);
    step.chosen = allocate("staged chosen", DType::i32, samples, kChosenColumns, Memory::pinned);
    step.best = allocate("staged best", DType::i32, samples, kBestColumns, Memory::pinned);
  }
  for (int64_t slot = 0; slot < sequences; ++slot) {
    staged_counts.push_back(allocate("staged counts", DType::u16, 1, vocabulary, Memory::pinned));
  }
}

}  // namespace turbo
