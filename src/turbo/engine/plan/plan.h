// The memory plan: a pure function of the model, the settings and the device, made before anything is loaded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "turbo/engine/plan/draft_plan.h"
#include "turbo/engine/plan/image_plan.h"
#include "turbo/models/spec.h"
#include "turbo/ops/footprint.h"
#include "turbo/weights/slice.h"

namespace turbo {

// What is left out, the plan chooses. What is given, it keeps or refuses.
struct Settings {
  std::optional<int> session_len;
  std::optional<int> max_batch_size;
  std::optional<int> max_prefill_token_num;
  std::optional<double> cache_max_entry_count;
  std::optional<int64_t> cache_tokens;
  std::vector<int64_t> rank_memory;  // gpu_memory, the most that a rank may take: one size for all, or one for each
  // For an encoder that takes a picture whole: the largest, as given, and as the model's own processor has it.
  std::optional<int> max_image_tokens;
  int model_image_tokens = 16384;
  bool optional_encoder = false;  // it may be left out, if the model does not fit beside it
  DraftSource speculative = DraftSource::none;
  std::optional<int> speculative_num_draft_tokens;
  int kv_bits = 16;  // or 8 or 4, as quant_policy says
  int tp = 1;
  int pp = 1;
  int threads = 1;  // of each rank
  bool prefix_caching = true;
  bool graphs = true;         // CUDA: replay decode steps
  bool overlap = true;        // on a card or in a pipeline: launch a step while earlier ones run
  double step_timeout = 300;  // seconds, after which a step counts as hung

  int ranks() const { return tp * pp; }
  bool cache_given() const { return cache_tokens || cache_max_entry_count; }
};

// A card, or a rank's part of one that several share.
struct CardRoom {
  int64_t free_bytes = 0;
  bool drives_display = false;
  int64_t nccl_bytes = 0;  // of the free bytes, what NCCL takes if tp is more than 1
};

struct DeviceDescription {
  BackendKind kind = BackendKind::cpu;
  std::string name;
  int64_t free_bytes = 0;         // the host's, which its ranks share; or that of each rank's card, if `cards` is empty
  int64_t host_bytes = 0;         // for cards: the host's available memory, or 0 if that is not known
  std::vector<CardRoom> cards{};  // each rank's, stage by stage, and then the idle ones that a suggestion may use
  bool cards_chosen = false;      // by `devices`, so a suggestion keeps their number and their order
};

// That many decoding sequences, with room for that many tokens each.
struct GraphShape {
  int size = 1;
  int width = 1;
};

// What one rank takes.
struct MemoryUse {
  int64_t device_bytes = 0;     // what it may take: the device's free memory, or gpu_memory if that is less
  int64_t weights_bytes = 0;    // those on the device
  int64_t workspace_bytes = 0;  // the back end's scratch buffer included
  int64_t cache_bytes = 0;
  int64_t encoder_weights_bytes = 0;    // the vision encoder's part of the weights
  int64_t encoder_workspace_bytes = 0;  // and what it adds to the workspace
  int64_t mtp_weights_bytes = 0;        // the MTP head's part of the weights
  int64_t margin_bytes = 0;             // left free; on a card, the driver keeps kernels and graphs there
  int64_t driver_bytes = 0;             // an estimate of that part of the margin
  int64_t staging_bytes = 0;            // pinned host memory, so part of device_bytes only on a CPU
  int64_t host_embedding_bytes = 0;     // likewise pinned, if the input embedding is not on the card
  int64_t kv_bytes_per_token = 0;
  int64_t state_bytes_per_sequence = 0;  // of its whole blocks
};

// A run of the model's layers, which `tp` ranks hold.
struct StagePlan : MemoryUse {
  Range layers;
  int64_t block_bytes = 0;  // of its pool, as `block_elements` has it
  int tightest_rank = 0;    // among all the ranks, the one of this stage that may take the least
};

// Its own bytes are those of the tightest stage, for a report: a rank takes what its stage says. Settings, pages and
// graphs are the same on every stage.
struct Plan : MemoryUse {
  bool fits = false;
  std::string refusal;                   // if it does not fit: what needs how much, and the suggestions
  std::vector<std::string> suggestions;  // if it does not fit: strings of flags, each of which makes it fit
  std::vector<std::string> notes;        // each setting that was lowered, and why

  int64_t loading_bytes = 0;  // an estimate of the host memory that loading takes for a while, for all ranks
  int kv_bits = 16;
  int tp = 1;
  int session_len = 0;  // never more than the pool holds beside one state
  int max_batch_size = 0;
  int step_tokens = 0;         // the most in one step, decoding tokens included; at least max_batch_size
  int prefill_chunk = 0;       // the most prompt tokens in one step
  int busy_prefill_chunk = 0;  // the same while other sequences decode
  int pages = 0;
  int state_blocks = 0;  // the pages that one sequence's recurrent state takes, on every rank; 0 if it has none
  int steps_in_flight = 1;
  bool prefix_caching = true;
  int snapshot_interval = 4096;  // the most tokens between two snapshots of a recurrent state
  double step_timeout = Settings().step_timeout;
  std::vector<int> graph_sizes;  // ascending batch sizes; empty for no graphs
  OpLimits limits;
  std::optional<ImagePlan> images;  // without it, the model must be loaded without its encoder
  DraftPlan drafts;
  std::vector<StagePlan> stages{StagePlan()};  // in order; without a pipeline, the only one has every layer

  int pp() const { return static_cast<int>(stages.size()); }
  std::vector<GraphShape> graphs() const;
  // What the pool holds beside one state.
  int64_t cache_tokens() const { return int64_t{pages - state_blocks} * kPageTokens; }
  // How many requests of that many tokens run at once, with none preempted.
  int requests_at_once(int tokens) const;
};

// The model as some flags would make it, for a suggestion.
struct SmallerModel {
  std::string flags;
  ModelSpec spec;
};

// Throws ModelError for a spec that cannot run, and Error for settings that make no sense.
Plan make_plan(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device,
               const std::vector<SmallerModel>& smaller = {});

}  // namespace turbo
