#include "turbo/engine/plan/sizer.h"

#include <algorithm>

#include "turbo/core/error.h"
#include "turbo/engine/workspace.h"

namespace turbo {
namespace {

// Within these, the indices in a step's tables fit in int32, and no size overflows 64 bits.
constexpr int kMaxSessionLen = 1 << 24;
constexpr int kMaxBatchSize = 4096;
constexpr int kMaxPrefillChunk = 1 << 20;
constexpr int64_t kMaxPages = INT32_MAX / kPageTokens;

// An encoder's attention grows with the square of a picture's size, and a CPU would take many minutes for a larger one.
constexpr int kCpuImageTokens = 4096;
constexpr int kLeastEncoderRows = 64;  // that an op may take, however small the steps are

constexpr int kCardChunk = 8192;
// A pipeline's stages overlap on one prompt only if it is cut into several chunks.
constexpr int kPipelineChunk = 1024;

constexpr int64_t kCardMargin = 512 * kMiB;
constexpr int64_t kDisplayMargin = 1536 * kMiB;
// Estimates, on the high side, of what the driver takes for loaded kernels, and for one layer of one graph.
constexpr int64_t kKernelBytes = 128 * kMiB;
constexpr int64_t kGraphLayerBytes = kMiB / 8;

// Room for cached prefixes, beyond what a full batch can hold: the larger of these.
constexpr int64_t kPrefixSessions = 4;
constexpr int64_t kPrefixTokens = 65536;
// A conversation is resumed from snapshots of its state: one after the system prompt, and one at its latest turn.
constexpr int64_t kSnapshotsEach = 2;

constexpr int64_t pages_for(int64_t tokens) { return (tokens - 1) / kPageTokens + 1; }

// 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128 and so on: padding never adds more than half to a large batch.
std::vector<int> graph_sizes_up_to(int max_batch_size) {
  std::vector<int> sizes;
  for (int size = 1; size < max_batch_size; size *= 2) {
    sizes.push_back(size);
    if (size >= 16 && size * 3 / 2 < max_batch_size) sizes.push_back(size * 3 / 2);
  }
  sizes.push_back(max_batch_size);
  return sizes;
}

int64_t block_bytes(const Needs& needs, int state_blocks) {
  return block_elements(needs, state_blocks) * size_of(DType::f16);
}

}  // namespace

Sizer::Sizer(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device, const Census& census,
             const Split& split, bool embedding_on_host)
    : spec_(spec),
      settings_(settings),
      device_(device),
      census_(census),
      card_(device.kind == BackendKind::cuda),
      host_bytes_(card_ ? device.host_bytes : device.free_bytes) {
  fixed_.kv_bits = settings.kv_bits;
  fixed_.state_blocks = census.state_blocks();
  fixed_.tp = settings.tp;
  fixed_.steps_in_flight = settings.overlap ? std::max(settings.pp, card_ ? 2 : 1) : 1;
  fixed_.prefix_caching = settings.prefix_caching;
  fixed_.step_timeout = settings.step_timeout;
  fixed_.stages.resize(split.size());
  for (int index = 0; index < settings.pp; ++index) {
    StagePlan& stage = fixed_.stages[index];
    const auto& [weights, decoder] = census.stage(split[index]);
    stage.layers = split[index];
    stage.device_bytes = INT64_MAX;
    for (int rank = (index + 1) * settings.tp - 1; rank >= index * settings.tp; --rank) {
      if (room_of(rank).device_bytes > stage.device_bytes) continue;
      stage.device_bytes = room_of(rank).device_bytes;
      stage.tightest_rank = rank;
    }
    stage.host_embedding_bytes = embedding_on_host ? weights.looked_up_bytes() : 0;
    stage.weights_bytes = weights.bytes() - stage.host_embedding_bytes;
    stage.encoder_weights_bytes = decoder.is_first() ? census.encoder_bytes() : 0;
    stage.mtp_weights_bytes = decoder.is_last() ? census.mtp_bytes() : 0;
    stage.block_bytes = block_bytes(decoder.needs(), fixed_.state_blocks);
    stage.kv_bytes_per_token = stage.block_bytes / kPageTokens;
    stage.state_bytes_per_sequence = fixed_.state_blocks * stage.block_bytes;
    raise_to(fixed_.loading_bytes, weights.loading_bytes());  // the stages load in turn
  }
  static_cast<MemoryUse&>(fixed_) = tightest(fixed_);
}

Plan Sizer::fit() const {
  const Choice choice = first_choice();
  Plan plan = fixed_;
  plan.refusal = beyond_limits(choice);
  if (!plan.refusal.empty()) return plan;

  plan = size(lower(choice, spec_, settings_, [this](const Choice& each) { return size(each).fits; }));
  if (plan.fits) {
    plan.notes = notes(plan);
  } else {
    plan.refusal = shortage(plan);
  }
  return plan;
}

Plan Sizer::wanted_plan() const { return beyond_limits(first_choice()).empty() ? size(first_choice()) : fixed_; }

// Beside its layers, a stage holds much the same whichever they are.
StageMeasure Sizer::capacity(const Plan& plan) const {
  std::vector<StagePlan> bare = plan.stages;
  std::vector<int64_t> other_elements;  // of a page: the MTP head's
  for (StagePlan& stage : bare) {
    const Census::Layers own = census_.layers(stage.layers);
    stage.weights_bytes -= own.weights_bytes;
    other_elements.push_back(census_.stage(stage.layers).decoder.needs().page_elements - own.page_elements);
  }
  return [this, bare, other_elements](int index, Range run) {
    const Census::Layers layers = census_.layers(run);
    StagePlan stage = bare[index];
    stage.weights_bytes += layers.weights_bytes;
    Needs needs;
    needs.page_elements = other_elements[index] + layers.page_elements;
    needs.state_units = layers.state_units;
    stage.block_bytes = block_bytes(needs, fixed_.state_blocks);
    return pages_in(stage);
  };
}

Sizer::RankRoom Sizer::room_of(int rank) const {
  RankRoom room{card_ ? device_.free_bytes : device_.free_bytes / settings_.ranks(), 0, false};
  if (card_ && !device_.cards.empty()) {
    const CardRoom& card = device_.cards[rank];
    room.free_bytes = std::max<int64_t>(card.free_bytes - (settings_.tp > 1 ? card.nccl_bytes : 0), 0);
    room.drives_display = card.drives_display;
  }
  const std::vector<int64_t>& most = settings_.rank_memory;
  room.device_bytes = most.empty() ? room.free_bytes : std::min(room.free_bytes, most[most.size() == 1 ? 0 : rank]);
  return room;
}

int64_t Sizer::margin(const RankRoom& room, int64_t driver_bytes) const {
  if (settings_.cache_given()) return driver_bytes;
  // What gpu_memory holds back is already free for a display, or for the rest of a CPU's process.
  const int64_t held_back = room.free_bytes - room.device_bytes;
  if (!card_) return std::max<int64_t>(std::min(room.free_bytes / 16, kCardMargin) - held_back, 0);
  return std::max({driver_bytes, kCardMargin, room.drives_display ? kDisplayMargin - held_back : 0});
}

int64_t Sizer::working_bytes(const MemoryUse& use) const {
  return use.workspace_bytes + (card_ ? 0 : use.staging_bytes);
}

// What is left for the cache.
int64_t Sizer::spare_bytes(const MemoryUse& use) const {
  return use.device_bytes - use.weights_bytes - working_bytes(use) - use.margin_bytes;
}

// The most that the cache may take of a stage, whatever the workspace leaves.
int64_t Sizer::allowance(const StagePlan& stage) const {
  if (settings_.cache_tokens) return stage.device_bytes;
  if (const std::optional<double> fraction = settings_.cache_max_entry_count) {
    return *fraction * std::max<int64_t>(stage.device_bytes - stage.weights_bytes, 0);
  }
  return room_of(stage.tightest_rank).free_bytes / (card_ ? 1 : 4);
}

double Sizer::pages_in(const StagePlan& stage) const {
  const double bytes = std::min(spare_bytes(stage), allowance(stage));
  return bytes < 0 ? bytes : bytes / stage.block_bytes;
}

// The pool's size if that was given, and otherwise the most that it may be.
int64_t Sizer::page_limit() const {
  if (settings_.cache_tokens) return pages_for(*settings_.cache_tokens) + fixed_.state_blocks;
  int64_t pages = kMaxPages;
  for (const StagePlan& stage : fixed_.stages) pages = std::min(pages, allowance(stage) / stage.block_bytes);
  return pages;
}

int64_t Sizer::useful_pages(const Choice& choice) const {
  const int64_t session = pages_for(choice.session_len);
  const int64_t prefixes = std::max(kPrefixSessions * session, pages_for(kPrefixTokens));
  const int64_t snapshots = (choice.max_batch_size + kPrefixSessions) * kSnapshotsEach * fixed_.state_blocks;
  return choice.max_batch_size * (session + fixed_.state_blocks) +
         (settings_.prefix_caching ? prefixes + snapshots : 0);
}

int64_t Sizer::needed_pages(int session_len) const {
  const bool chosen = !settings_.session_len && !settings_.cache_given() && session_len > kContextFloor;
  return pages_for(session_len) + fixed_.state_blocks * (chosen && settings_.prefix_caching ? 1 + kSnapshotsEach : 1);
}

// No step can hold more than a batch of whole sessions, and by default none needs more than one.
int Sizer::useful_chunk(const Choice& choice) const {
  int64_t chunk = std::min<int64_t>(choice.prefill_chunk, int64_t{choice.session_len} * choice.max_batch_size);
  if (!settings_.max_prefill_token_num) chunk = std::min<int64_t>(chunk, std::max(choice.session_len, kSmallChunk));
  return chunk;
}

// Weights reach a card through the scratch buffer, so only the host's peak is higher while loading. On a CPU the
// workspace and the cache are still untouched then.
int64_t Sizer::loading_peak() const {
  int64_t bytes = fixed_.loading_bytes;
  for (const StagePlan& stage : fixed_.stages) {
    bytes += settings_.tp * (card_ ? stage.host_embedding_bytes : stage.weights_bytes);
  }
  return bytes;
}

bool Sizer::can_load() const { return loading_peak() <= host_bytes_; }

Choice Sizer::wanted() const {
  const int chunk = !card_ ? kSmallChunk : settings_.pp > 1 ? kPipelineChunk : kCardChunk;
  Choice choice{settings_.session_len.value_or(spec_.context), settings_.max_prefill_token_num.value_or(chunk),
                settings_.max_batch_size.value_or(card_ ? 128 : 64), 0};
  if (spec_.vision && spec_.vision->tile == 0) {
    const int own = settings_.model_image_tokens;
    choice.image_tokens = std::min(settings_.max_image_tokens.value_or(card_ ? own : kCpuImageTokens), own);
  }
  return choice;
}

// What is wanted, with no more of a session than the pool could ever hold.
Choice Sizer::first_choice() const {
  Choice choice = wanted();
  if (!settings_.session_len) choice.session_len = std::min(choice.session_len, kMaxSessionLen);
  if (!settings_.session_len || settings_.cache_given()) {
    const int64_t pool_tokens = std::clamp<int64_t>(page_limit() - fixed_.state_blocks, 1, kMaxPages) * kPageTokens;
    choice.session_len = std::min<int64_t>(choice.session_len, pool_tokens);
  }
  return choice;
}

std::string Sizer::beyond_limits(const Choice& choice) const {
  const auto excess = [](const char* name, int64_t value, int64_t most) {
    return concat(name, " is ", value, ", and the most that turbo takes is ", most, ".");
  };
  if (choice.session_len > kMaxSessionLen) return excess("session_len", choice.session_len, kMaxSessionLen);
  if (choice.max_batch_size > kMaxBatchSize) return excess("max_batch_size", choice.max_batch_size, kMaxBatchSize);
  if (useful_chunk(choice) > kMaxPrefillChunk) {
    return excess("max_prefill_token_num", choice.prefill_chunk, kMaxPrefillChunk);
  }
  if (page_limit() > kMaxPages)
    return excess("cache_tokens", *settings_.cache_tokens, (kMaxPages - fixed_.state_blocks) * kPageTokens);
  return "";
}

Plan Sizer::size(const Choice& choice) const {
  Plan plan = fixed_;
  plan.session_len = choice.session_len;
  plan.max_batch_size = choice.max_batch_size;
  plan.prefill_chunk = useful_chunk(choice);
  plan.busy_prefill_chunk = std::min(plan.prefill_chunk, settings_.max_prefill_token_num.value_or(kSmallChunk));
  plan.drafts = sized_for(census_.drafts(), plan.max_batch_size, card_ && settings_.graphs);
  plan.step_tokens =
      std::max({plan.prefill_chunk, plan.busy_prefill_chunk + plan.max_batch_size - 1, plan.drafts.tokens});
  if (card_ && settings_.graphs) plan.graph_sizes = graph_sizes_up_to(plan.max_batch_size);
  plan.limits = census_.limits();
  plan.limits.tokens = plan.step_tokens;
  plan.limits.sequences = std::max(plan.max_batch_size, plan.drafts.tokens);  // it also bounds the rows of Sample
  plan.limits.context = plan.session_len;
  plan.limits.threads = settings_.threads;
  if (spec_.vision) {
    plan.images = plan_images(spec_, std::min(choice.image_tokens, plan.session_len), plan.prefill_chunk);
    raise_to(plan.limits.tokens, kLeastEncoderRows);
  }

  int64_t room = kMaxPages;
  for (int index = 0; index < plan.pp(); ++index) {
    StagePlan& stage = plan.stages[index];
    size_workspace(plan, index, stage);
    room = std::min(room, spare_bytes(stage) / stage.block_bytes);
  }
  const int64_t needed = needed_pages(plan.session_len);
  int64_t pages = page_limit();
  if (!settings_.cache_tokens) pages = std::min(pages, useful_pages(choice));
  if (!settings_.cache_given()) pages = std::min(pages, room);
  plan.fits = needed <= pages && pages <= room && (card_ || can_load());
  plan.pages = std::max(pages, needed);
  for (StagePlan& stage : plan.stages) stage.cache_bytes = plan.pages * stage.block_bytes;
  static_cast<MemoryUse&>(plan) = tightest(plan);
  return plan;
}

// With the margin, which grows with the graphs.
void Sizer::size_workspace(const Plan& plan, int index, StagePlan& stage) const {
  const Footprint& footprint = census_.footprint();
  stage.workspace_bytes = pooled_bytes(footprint.scratch_bytes(plan.limits));
  const auto count = [&stage](const std::string&, DType dtype, int64_t rows, int64_t columns, Memory memory) {
    int64_t& total = memory == Memory::device ? stage.workspace_bytes : stage.staging_bytes;
    total += pooled_bytes(rows * columns * size_of(dtype));
    return Buffer();
  };
  const Decoder& decoder = census_.stage(stage.layers).decoder;
  stage.encoder_workspace_bytes = Workspace(plan, 0, decoder, footprint.activation, count).encoder_bytes;

  const int64_t graphs = plan.graphs().size();
  stage.driver_bytes = card_ ? kKernelBytes + graphs * stage.layers.count * kGraphLayerBytes : 0;
  // Another rank may have more memory, and yet less beside its margin.
  for (int rank = index * plan.tp; rank < (index + 1) * plan.tp; ++rank) {
    const RankRoom room = room_of(rank);
    raise_to(stage.margin_bytes, margin(room, stage.driver_bytes) - (room.device_bytes - stage.device_bytes));
  }
}

const StagePlan& Sizer::tightest(const Plan& plan) const {
  return *std::min_element(plan.stages.begin(), plan.stages.end(),
                           [this](const auto& one, const auto& other) { return pages_in(one) < pages_in(other); });
}

std::vector<std::string> Sizer::notes(const Plan& plan) const {
  const Choice wanted = this->wanted();
  std::vector<std::string> notes;
  const auto note = [&notes](const auto&... parts) { notes.push_back(concat(parts...)); };
  const int64_t pool_tokens = plan.cache_tokens();
  if (plan.session_len < wanted.session_len && settings_.session_len) {
    note("session_len is ", plan.session_len, ", NOT the ", wanted.session_len, " that was given, because the cache ",
         "that was asked for holds no more. Longer requests will be refused; a larger ",
         settings_.cache_tokens ? "cache_tokens" : "cache_max_entry_count", " admits them.");
  } else if (plan.session_len < wanted.session_len) {
    note("session_len was lowered from the model's ", wanted.session_len, " to ", plan.session_len, ": beside ",
         format_bytes(plan.weights_bytes), " of weights in ", format_bytes(plan.device_bytes),
         plan.pp() > 1 ? " on the tightest stage" : "", ", there is room for a cache of ", pool_tokens, " tokens (",
         format_bytes(plan.cache_bytes), ").");
  } else if (plan.session_len > spec_.context) {
    note("session_len is ", plan.session_len, ", but the model was made for ", spec_.context, " tokens.");
  }
  if (plan.prefill_chunk < useful_chunk({plan.session_len, wanted.prefill_chunk, plan.max_batch_size, 0})) {
    note("max_prefill_token_num was lowered from ", wanted.prefill_chunk, " to ", plan.prefill_chunk,
         ", to fit in memory.");
  } else if (plan.prefill_chunk < wanted.prefill_chunk && settings_.max_prefill_token_num) {
    note("max_prefill_token_num is in effect ", plan.prefill_chunk, ", which is a whole batch of whole sessions.");
  }
  if (plan.max_batch_size < wanted.max_batch_size) {
    note("max_batch_size was lowered from ", wanted.max_batch_size, " to ", plan.max_batch_size, ", to fit in memory.");
  }
  if (wanted.image_tokens == 0 && settings_.max_image_tokens) {
    note("max_image_tokens is not used, because the model ",
         spec_.vision ? "cuts pictures into tiles of one size." : "is run without a vision encoder.");
  } else if (plan.images && plan.images->tile_tokens < std::min(wanted.image_tokens, plan.session_len)) {
    note("max_image_tokens was lowered from ", wanted.image_tokens, " to ", plan.images->tile_tokens,
         ", to fit in memory. Larger pictures are scaled down.");
  }
  if (settings_.cache_max_entry_count && settings_.cache_tokens) {
    note("cache_max_entry_count is not used, because cache_tokens gives the cache's size.");
  } else if (settings_.cache_max_entry_count && plan.pages < page_limit()) {
    note("The cache takes ", format_bytes(plan.cache_bytes), " (", pool_tokens,
         " tokens), less than cache_max_entry_count allows, because a full batch could use no more.");
  }
  if (host_bytes_ > 0 && !can_load()) {
    note("Loading takes about ", format_bytes(loading_peak()), " of host memory, and only ", format_bytes(host_bytes_),
         " is available.");
  }
  return notes;
}

std::string Sizer::shortage(const Plan& plan) const {
  const StagePlan& stage = tightest(plan);
  const auto [first, count] = stage.layers;
  const std::string who =
      plan.pp() == 1 ? "It" : concat("In the best split, the stage of layers ", first, "-", first + count - 1);
  const int64_t total = plan.weights_bytes + working_bytes(plan) + plan.cache_bytes + plan.margin_bytes;
  const bool limited = plan.device_bytes < room_of(stage.tightest_rank).free_bytes;
  const std::string text =
      concat(who, " needs ", format_bytes(total), plan.tp > 1 ? " a rank" : "", ": ", format_bytes(plan.weights_bytes),
             " of weights, ", format_bytes(working_bytes(plan)), " of workspace (max_batch_size ", plan.max_batch_size,
             ", max_prefill_token_num ", plan.prefill_chunk, "), ", format_bytes(plan.cache_bytes), " of cache (",
             plan.cache_tokens(), " tokens", plan.state_blocks > 0 ? " and a recurrent state" : "",
             ") and a margin of ", format_bytes(plan.margin_bytes), ". ",
             limited ? "gpu_memory allows " : "The free memory is ", format_bytes(plan.device_bytes));
  if (total > plan.device_bytes) return text + ".";
  if (!card_ && !can_load()) return concat(text, ", but loading takes about ", format_bytes(loading_peak()), ".");
  if (!settings_.cache_given())
    return text + ", and unless its size is given, the cache takes at most a quarter of what is free.";
  return text + ", and cache_max_entry_count's share of what the weights leave is less than that cache.";
}

}  // namespace turbo
