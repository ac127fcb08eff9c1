#include "turbo/engine/plan.h"

#include <bitset>
#include <cmath>
#include <utility>

#include "turbo/core/error.h"
#include "turbo/engine/planner.h"
#include "turbo/models/decoder.h"
#include "turbo/ops/kv_layout.h"

namespace turbo {
namespace {

void validate(const Settings& settings, const DeviceDescription& device) {
  const auto positive = [](const char* name, std::optional<int64_t> value) {
    require(value.value_or(1) >= 1, name, ": expected 1 or more, found ", value.value_or(1));
  };
  positive("session_len", settings.session_len);
  positive("max_batch_size", settings.max_batch_size);
  positive("max_prefill_token_num", settings.max_prefill_token_num);
  positive("cache_tokens", settings.cache_tokens);
  positive("gpu_memory", settings.gpu_memory);
  positive("tp", settings.tp);
  positive("threads", settings.threads);
  require(settings.kv_bits == 16 || settings.kv_bits == 8 || settings.kv_bits == 4,
          "kv_bits: expected 16, 8 or 4, found ", settings.kv_bits);
  const double fraction = settings.cache_max_entry_count.value_or(0.5);
  require(fraction > 0 && fraction < 1, "cache_max_entry_count: expected a fraction above 0 and below 1, found ",
          fraction);
  require(settings.step_timeout > 0, "step_timeout: expected a number of seconds above 0, found ",
          settings.step_timeout);
  require(device.free_bytes >= 0, "free_bytes: expected 0 or more, found ", device.free_bytes);
}

// Which of the given settings a suggestion may replace.
enum Freedom : unsigned { kSession = 1, kBatch = 2, kChunk = 4, kCache = 8, kMemory = 16 };

// Finds flags that make a refused plan fit: it plans again with some given settings left out, and reads off what the
// plan chose for them.
class Advisor {
 public:
  Advisor(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device)
      : spec_(spec), given_(settings), device_(device) {}

  // Each change that works alone; failing those, the fewest that work together.
  std::vector<std::string> suggestions() const {
    std::vector<std::string> found;
    for (size_t changes = 1; changes <= kFreedoms && found.empty(); ++changes) {
      for (unsigned freedoms = 1; freedoms < 1u << kFreedoms; ++freedoms) {
        if (std::bitset<kFreedoms>(freedoms).count() != changes) continue;
        if (const auto flags = suggest(freedoms)) found.push_back(*flags);
      }
    }
    // Left to itself, the cache keeps a margin, or a CPU's quarter, that a cache of a given size need not.
    if (given_.session_len && !given_.cache_tokens && !given_.cache_max_entry_count) {
      Settings settings = given_;
      settings.cache_tokens = given_.session_len;
      if (fit_plan(spec_, settings, device_).fits) found.push_back(concat("--cache-tokens ", *settings.cache_tokens));
    }
    return found;
  }

 private:
  static constexpr size_t kFreedoms = 5;

  std::optional<std::string> suggest(unsigned freedoms) const {
    Settings free = given_;
    bool all_given = true;
    const auto leave_out = [&](auto& setting) { all_given &= std::exchange(setting, std::nullopt).has_value(); };
    if (freedoms & kSession) leave_out(free.session_len);
    if (freedoms & kBatch) leave_out(free.max_batch_size);
    if (freedoms & kChunk) leave_out(free.max_prefill_token_num);
    if (freedoms & kMemory) leave_out(free.gpu_memory);
    if (freedoms & kCache) {
      all_given &= free.cache_tokens || free.cache_max_entry_count;
      free.cache_tokens.reset();
      free.cache_max_entry_count.reset();
    }
    if (!all_given) return std::nullopt;
    const Plan plan = fit_plan(spec_, free, device_);
    if (!plan.fits) return std::nullopt;

    Settings settings = given_;
    std::string flags;
    const auto give = [&](auto& setting, const char* flag, auto value) {
      setting = value;
      flags += concat(flags.empty() ? "" : " ", flag, " ", value);
    };
    if (freedoms & kSession) give(settings.session_len, "--session-len", plan.session_len);
    if (freedoms & kBatch) give(settings.max_batch_size, "--max-batch-size", plan.max_batch_size);
    if (freedoms & kChunk) give(settings.max_prefill_token_num, "--max-prefill-token-num", plan.prefill_chunk);
    if (freedoms & kCache) {
      const double fraction = std::floor(100.0 * plan.cache_bytes / (plan.device_bytes - plan.weights_bytes)) / 100;
      if (given_.cache_tokens || fraction == 0) {
        give(settings.cache_tokens, "--cache-tokens", int64_t{plan.pages} * kPageTokens);
      } else {
        give(settings.cache_max_entry_count, "--cache-max-entry-count", fraction);
      }
    }
    if (freedoms & kMemory) {
      settings.gpu_memory = round_up(plan.device_bytes, kMiB);
      flags += concat(flags.empty() ? "" : " ", "--gpu-memory ", *settings.gpu_memory / kMiB, "MiB");
    }
    if (!fit_plan(spec_, settings, device_).fits) return std::nullopt;
    return flags;
  }

  const ModelSpec& spec_;
  const Settings& given_;
  const DeviceDescription& device_;
};

// The spec that `--quantize` would make, in the formats of turbo/convert/quantize.py. Only a dense model has one.
std::optional<ModelSpec> quantized(ModelSpec spec, int bits) {
  bool dense = true;
  const auto quantize = [&dense](MatrixFormat& format, int columns, int to_bits) {
    constexpr int kGroup = 32;
    dense &= !format.quantized();
    if (columns % kGroup == 0) format = {DType::f16, to_bits, kGroup, to_bits == 4};
  };
  quantize(spec.embedding, spec.hidden, 8);
  if (!spec.tied) quantize(spec.head.format, spec.hidden, 8);
  for (auto& [mixer, feed_forward] : spec.layers) {
    for (const MixerMatrix& matrix : matrices_of(mixer, spec.hidden)) {
      if (!matrix.stays_dense) quantize(matrix.projection->format, matrix.columns, bits);
    }
    for (ProjectionSpec* projection : {&feed_forward.gate, &feed_forward.up}) {
      quantize(projection->format, spec.hidden, bits);
    }
    quantize(feed_forward.down.format, feed_forward.width, bits);
  }
  return dense ? std::optional(spec) : std::nullopt;
}

// The fewest cards on which it fits as it is, or else with other settings.
std::optional<std::string> more_ranks(const ModelSpec& spec, Settings settings, const DeviceDescription& device) {
  std::optional<std::string> with_changes;
  while (settings.tp < device.cards) {
    if (!divides_among(spec, ++settings.tp)) continue;
    const std::string flag = concat("--tp ", settings.tp);
    if (fit_plan(spec, settings, device).fits) return flag;
    if (with_changes) continue;
    const std::vector<std::string> changes = Advisor(spec, settings, device).suggestions();
    if (!changes.empty()) with_changes = flag + " " + changes.front();
  }
  return with_changes;
}

// Quantising changes the answers, so it is suggested only when no setting helps.
std::vector<std::string> suggestions(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  std::vector<std::string> found = Advisor(spec, settings, device).suggestions();
  if (const std::optional<std::string> flags = more_ranks(spec, settings, device)) found.push_back(*flags);
  if (!found.empty()) return found;
  for (const int bits : {8, 4}) {
    const std::optional<ModelSpec> smaller = quantized(spec, bits);
    if (!smaller || !divides_among(*smaller, settings.tp)) continue;
    const std::string flag = concat("--quantize int", bits);
    if (fit_plan(*smaller, settings, device).fits) {
      found.push_back(flag);
      continue;
    }
    for (const std::string& flags : Advisor(*smaller, settings, device).suggestions())
      found.push_back(flag + " " + flags);
  }
  return found;
}

}  // namespace

Plan make_plan(const ModelSpec& spec, const Settings& settings, const DeviceDescription& device) {
  validate(settings, device);
  Plan plan = fit_plan(spec, settings, device);
  if (plan.fits) return plan;

  plan.suggestions = suggestions(spec, settings, device);
  plan.refusal = concat(
      "The model does not fit on ", device.name.empty() ? "this device" : device.name, ". ", plan.refusal,
      plan.suggestions.empty() ? " It takes a smaller model, or more free memory." : " It fits with any one of these:");
  for (const std::string& flags : plan.suggestions) plan.refusal += "\n  " + flags;
  return plan;
}

}  // namespace turbo
