#include "turbo/engine/planner.h"

#include <algorithm>
#include <memory>

#include "turbo/core/error.h"
#include "turbo/engine/lowering.h"
#include "turbo/engine/workspace.h"
#include "turbo/models/decoder.h"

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

// Pinned memory cannot be swapped out, so the embedding leaves this much of the host's for all else.
constexpr int64_t kHostReserve = kGiB;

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

class Planner {
 public:
  Planner(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device)
      : spec_(spec),
        settings_(settings),
        drafts_(plan_drafts(spec, device.kind, settings.speculative, settings.speculative_num_draft_tokens)),
        footprint_(footprint_of(device.kind)),
        card_(device.kind == BackendKind::cuda),
        display_(device.drives_display),
        host_bytes_(card_ ? device.host_bytes : device.free_bytes),
        free_bytes_(card_ ? device.free_bytes : device.free_bytes / settings.tp),
        device_bytes_(std::min(free_bytes_, settings.gpu_memory.value_or(free_bytes_))) {
    WeightCounter counter(footprint_);
    // No rank holds more than rank 0.
    decoder_ =
        std::make_shared<Decoder>(spec, Shard{0, settings.tp}, footprint_, counter, settings.kv_bits, drafts_.most);
    const Needs& needs = decoder_->needs();
    if (spec.vision) encoder_weights_bytes_ = counter.bytes() - bytes_without(&ModelSpec::vision);
    if (spec.mtp) {
      mtp_weights_bytes_ = counter.bytes() - bytes_without(&ModelSpec::mtp);
      const int64_t unread = mtp_weights_bytes_ + encoder_weights_bytes_ + counter.looked_up_bytes();
      drafts_.round_cost = round_cost(mtp_weights_bytes_, counter.bytes() - unread);
    }
    weights_bytes_ = counter.bytes();
    movable_bytes_ = card_ ? counter.looked_up_bytes() : 0;
    loading_bytes_ = counter.loading_bytes();
    page_bytes_ = needs.page_elements * size_of(DType::f16);
    state_blocks_ = state_blocks(needs.state_units, page_bytes_);
  }

  // The embedding goes to the host before any setting gives way, since that costs only a row over the bus a token.
  Plan plan() const {
    Plan on_device = fit();
    if (movable_bytes_ == 0 || host_bytes_ == 0) return on_device;
    Planner moved = *this;
    moved.weights_bytes_ -= movable_bytes_;
    moved.host_embedding_bytes_ = movable_bytes_;
    Plan on_host = moved.fit();
    if (on_device.fits && merit(on_host, spec_) <= merit(on_device, spec_)) return on_device;

    const int64_t needed = settings_.tp * movable_bytes_ + on_host.staging_bytes + loading_bytes_ + kHostReserve;
    if (needed <= host_bytes_) return on_host;
    const std::string why = concat("The input embedding could leave the card if the host had ", format_bytes(needed),
                                   " of memory available, but it has ", format_bytes(host_bytes_), ".");
    if (on_device.fits) {
      on_device.notes.push_back(why);
    } else if (on_host.fits) {
      on_device.refusal += " " + why;
    }
    return on_device;
  }

 private:
  template <class Part>
  int64_t bytes_without(Part ModelSpec::* part) const {
    ModelSpec rest = spec_;
    (rest.*part).reset();
    WeightCounter counter(footprint_);
    const Decoder counted(rest, {0, settings_.tp}, footprint_, counter, settings_.kv_bits);
    return counter.bytes();
  }

  int wanted_image_tokens() const {
    if (!spec_.vision || spec_.vision->tile > 0) return 0;
    const int own = settings_.model_image_tokens;
    return std::min(settings_.max_image_tokens.value_or(card_ ? own : std::min(own, kCpuImageTokens)), own);
  }

  Plan fit() const {
    const Choice wanted{settings_.session_len.value_or(spec_.context),
                        settings_.max_prefill_token_num.value_or(card_ ? 8192 : kSmallChunk),
                        settings_.max_batch_size.value_or(card_ ? 128 : 64), wanted_image_tokens()};
    Choice choice = wanted;
    if (!settings_.session_len) choice.session_len = std::min(choice.session_len, kMaxSessionLen);
    if (!settings_.session_len || settings_.cache_given()) {
      const int64_t pool_tokens = std::clamp<int64_t>(page_limit() - state_blocks_, 1, kMaxPages) * kPageTokens;
      choice.session_len = std::min<int64_t>(choice.session_len, pool_tokens);
    }
    const std::string excess = beyond_limits(choice);
    if (!excess.empty()) {
      Plan refused = fixed_part();
      refused.refusal = excess;
      return refused;
    }

    Plan plan = size(lower(choice, spec_, settings_, [this](const Choice& each) { return size(each).fits; }));
    if (plan.fits) {
      plan.notes = notes(wanted, plan);
    } else {
      plan.refusal = shortage(plan);
    }
    return plan;
  }

  // The pool's size if that was given, and otherwise the most that it may be, whatever the workspace leaves.
  int64_t page_limit() const {
    if (settings_.cache_tokens) return pages_for(*settings_.cache_tokens) + state_blocks_;
    int64_t bytes = card_ ? free_bytes_ : free_bytes_ / 4;
    if (settings_.cache_max_entry_count) {
      bytes = *settings_.cache_max_entry_count * std::max<int64_t>(device_bytes_ - weights_bytes_, 0);
    }
    return std::min(bytes / page_bytes_, kMaxPages);
  }

  int64_t useful_pages(const Choice& choice) const {
    const int64_t session = pages_for(choice.session_len);
    const int64_t prefixes = std::max(kPrefixSessions * session, pages_for(kPrefixTokens));
    const int64_t snapshots = (choice.max_batch_size + kPrefixSessions) * kSnapshotsEach * state_blocks_;
    return choice.max_batch_size * (session + state_blocks_) + (settings_.prefix_caching ? prefixes + snapshots : 0);
  }

  // One session and its state. A long session that the plan chose also leaves room for its snapshots.
  int64_t needed_pages(int session_len) const {
    const bool chosen = !settings_.session_len && !settings_.cache_given() && session_len > kContextFloor;
    return pages_for(session_len) + state_blocks_ * (chosen && settings_.prefix_caching ? 1 + kSnapshotsEach : 1);
  }

  // No step can hold more than a batch of whole sessions, and by default none needs more than one.
  int useful_chunk(const Choice& choice) const {
    int64_t chunk = std::min<int64_t>(choice.prefill_chunk, int64_t{choice.session_len} * choice.max_batch_size);
    if (!settings_.max_prefill_token_num) chunk = std::min<int64_t>(chunk, std::max(choice.session_len, kSmallChunk));
    return chunk;
  }

  std::string beyond_limits(const Choice& choice) const {
    const auto excess = [](const char* name, int64_t value, int64_t most) {
      return concat(name, " is ", value, ", and the most that turbo takes is ", most, ".");
    };
    if (choice.session_len > kMaxSessionLen) return excess("session_len", choice.session_len, kMaxSessionLen);
    if (choice.max_batch_size > kMaxBatchSize) return excess("max_batch_size", choice.max_batch_size, kMaxBatchSize);
    if (useful_chunk(choice) > kMaxPrefillChunk) {
      return excess("max_prefill_token_num", choice.prefill_chunk, kMaxPrefillChunk);
    }
    if (page_limit() > kMaxPages)
      return excess("cache_tokens", *settings_.cache_tokens, (kMaxPages - state_blocks_) * kPageTokens);
    return "";
  }

  int64_t driver_bytes(int64_t graphs) const {
    const int64_t layers = spec_.layers.size();
    return card_ ? kKernelBytes + graphs * layers * kGraphLayerBytes : 0;
  }

  int64_t margin(int64_t driver) const {
    if (settings_.cache_given()) return driver;
    // What gpu_memory holds back is already free for a display, or for the rest of a CPU's process.
    const int64_t held_back = free_bytes_ - device_bytes_;
    if (!card_) return std::max<int64_t>(std::min(free_bytes_ / 16, kCardMargin) - held_back, 0);
    return std::max({driver, kCardMargin, display_ ? kDisplayMargin - held_back : 0});
  }

  Plan fixed_part() const {
    Plan plan;
    plan.device_bytes = device_bytes_;
    plan.weights_bytes = weights_bytes_;
    plan.encoder_weights_bytes = encoder_weights_bytes_;
    plan.mtp_weights_bytes = mtp_weights_bytes_;
    plan.host_embedding_bytes = host_embedding_bytes_;
    plan.loading_bytes = loading_bytes_;
    plan.kv_bytes_per_token = page_bytes_ / kPageTokens;
    plan.kv_bits = settings_.kv_bits;
    plan.state_blocks = state_blocks_;
    plan.state_bytes_per_sequence = plan.state_blocks * page_bytes_;
    plan.tp = settings_.tp;
    plan.steps_in_flight = card_ && settings_.overlap ? 2 : 1;
    plan.prefix_caching = settings_.prefix_caching;
    plan.step_timeout = settings_.step_timeout;
    return plan;
  }

  Plan size(const Choice& choice) const {
    Plan plan = fixed_part();
    plan.session_len = choice.session_len;
    plan.max_batch_size = choice.max_batch_size;
    plan.prefill_chunk = useful_chunk(choice);
    plan.busy_prefill_chunk = std::min(plan.prefill_chunk, settings_.max_prefill_token_num.value_or(kSmallChunk));
    plan.drafts = sized_for(drafts_, plan.max_batch_size, card_ && settings_.graphs);
    plan.step_tokens =
        std::max({plan.prefill_chunk, plan.busy_prefill_chunk + plan.max_batch_size - 1, plan.drafts.tokens});
    if (card_ && settings_.graphs) plan.graph_sizes = graph_sizes_up_to(plan.max_batch_size);
    plan.limits = decoder_->needs().limits;
    plan.limits.tokens = plan.step_tokens;
    plan.limits.sequences = std::max(plan.max_batch_size, plan.drafts.tokens);  // it also bounds the rows of Sample
    plan.limits.context = plan.session_len;
    plan.limits.threads = settings_.threads;
    if (spec_.vision) {
      plan.images = plan_images(spec_, std::min(choice.image_tokens, plan.session_len), plan.prefill_chunk);
      raise_to(plan.limits.tokens, kLeastEncoderRows);
    }

    plan.workspace_bytes = pooled_bytes(footprint_.scratch_bytes(plan.limits));
    const auto count = [&plan](const std::string&, DType dtype, int64_t rows, int64_t columns, Memory memory) {
      int64_t& total = memory == Memory::device ? plan.workspace_bytes : plan.staging_bytes;
      total += pooled_bytes(rows * columns * size_of(dtype));
      return Buffer();
    };
    plan.encoder_workspace_bytes = Workspace(plan, 0, *decoder_, footprint_.activation, count).encoder_bytes;
    plan.stages = {{{0, static_cast<int64_t>(spec_.layers.size())},
                    plan.weights_bytes,
                    plan.workspace_bytes,
                    plan.staging_bytes,
                    plan.host_embedding_bytes}};
    plan.driver_bytes = driver_bytes(plan.graphs().size());
    plan.margin_bytes = margin(plan.driver_bytes);

    const int64_t room = (device_bytes_ - weights_bytes_ - working_bytes(plan) - plan.margin_bytes) / page_bytes_;
    const int64_t needed = needed_pages(plan.session_len);
    int64_t pages = page_limit();
    if (!settings_.cache_tokens) pages = std::min(pages, useful_pages(choice));
    if (!settings_.cache_given()) pages = std::min(pages, room);
    plan.fits = needed <= pages && pages <= room && (card_ || can_load());
    plan.pages = std::max(pages, needed);
    plan.cache_bytes = plan.pages * page_bytes_;
    return plan;
  }

  // Weights reach a card through the scratch buffer, so only the host's peak is higher while loading. On a CPU the
  // workspace and the cache are still untouched then.
  int64_t loading_peak() const {
    return loading_bytes_ + settings_.tp * (card_ ? host_embedding_bytes_ : weights_bytes_);
  }
  bool can_load() const { return loading_peak() <= host_bytes_; }

  // Of the pool, beside one state.
  int64_t cache_tokens(const Plan& plan) const { return (plan.pages - state_blocks_) * kPageTokens; }

  int64_t working_bytes(const Plan& plan) const { return plan.workspace_bytes + (card_ ? 0 : plan.staging_bytes); }

  std::vector<std::string> notes(const Choice& wanted, const Plan& plan) const {
    std::vector<std::string> notes;
    const auto note = [&notes](const auto&... parts) { notes.push_back(concat(parts...)); };
    const int64_t pool_tokens = cache_tokens(plan);
    if (plan.session_len < wanted.session_len && settings_.session_len) {
      note("session_len is ", plan.session_len, ", NOT the ", wanted.session_len, " that was given, because the cache ",
           "that was asked for holds no more. Longer requests will be refused; a larger ",
           settings_.cache_tokens ? "cache_tokens" : "cache_max_entry_count", " admits them.");
    } else if (plan.session_len < wanted.session_len) {
      note("session_len was lowered from the model's ", wanted.session_len, " to ", plan.session_len, ": beside ",
           format_bytes(weights_bytes_), " of weights in ", format_bytes(device_bytes_),
           ", there is room for a cache of ", pool_tokens, " tokens (", format_bytes(plan.cache_bytes), ").");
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
      note("max_batch_size was lowered from ", wanted.max_batch_size, " to ", plan.max_batch_size,
           ", to fit in memory.");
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
      note("Loading takes about ", format_bytes(loading_peak()), " of host memory, and only ",
           format_bytes(host_bytes_), " is available.");
    }
    return notes;
  }

  std::string shortage(const Plan& plan) const {
    const int64_t total = weights_bytes_ + working_bytes(plan) + plan.cache_bytes + plan.margin_bytes;
    std::string text = concat(
        "It needs ", format_bytes(total), settings_.tp > 1 ? " a rank" : "", ": ", format_bytes(weights_bytes_),
        " of weights, ", format_bytes(working_bytes(plan)), " of workspace (max_batch_size ", plan.max_batch_size,
        ", max_prefill_token_num ", plan.prefill_chunk, "), ", format_bytes(plan.cache_bytes), " of cache (",
        cache_tokens(plan), " tokens", state_blocks_ > 0 ? " and a recurrent state" : "", ") and a margin of ",
        format_bytes(plan.margin_bytes), ". ",
        device_bytes_ < free_bytes_ ? "gpu_memory allows " : "The free memory is ", format_bytes(device_bytes_));
    if (total > device_bytes_) return text + ".";
    if (!card_ && !can_load()) return concat(text, ", but loading takes about ", format_bytes(loading_peak()), ".");
    if (!settings_.cache_given())
      return text + ", and unless its size is given, the cache takes at most a quarter of what is free.";
    return text + ", and cache_max_entry_count's share of what the weights leave is less than that cache.";
  }

  const ModelSpec& spec_;
  const Settings& settings_;
  DraftPlan drafts_;
  Footprint footprint_;
  bool card_, display_;
  int64_t host_bytes_;
  int64_t free_bytes_, device_bytes_;       // for one rank, before and after gpu_memory
  std::shared_ptr<const Decoder> decoder_;  // of empty buffers
  int64_t encoder_weights_bytes_ = 0, mtp_weights_bytes_ = 0;
  int64_t weights_bytes_ = 0;  // on the device
  int64_t movable_bytes_ = 0;  // of the weights, what may be on the host instead
  int64_t host_embedding_bytes_ = 0, loading_bytes_ = 0, page_bytes_ = 0, state_blocks_ = 0;
};

}  // namespace

Plan fit_plan(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  return Planner(spec, settings, device).plan();
}

}  // namespace turbo
