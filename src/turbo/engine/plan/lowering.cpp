#include "turbo/engine/plan/lowering.h"

#include <algorithm>

namespace turbo {
namespace {

constexpr int kLargePicture = 2048;  // tokens: 1920 x 1080 pixels, at 32 a side
constexpr int kSmallPicture = 256;
// An encoder's memory comes out of the chunk and the picture before it takes the context below this.
constexpr int kContextBesideEncoder = 65536;

// The longest that fits, up to `longest`; one page's worth if none does.
int longest_session(Choice choice, int longest, const Fits& fits) {
  const auto tokens = [longest](int64_t pages) { return std::min<int64_t>(pages * kPageTokens, longest); };
  int64_t least = 1, most = ceil_div(int64_t{longest}, kPageTokens);
  while (least < most) {
    const int64_t pages = (least + most + 1) / 2;
    choice.session_len = tokens(pages);
    if (fits(choice)) {
      least = pages;
    } else {
      most = pages - 1;
    }
  }
  return tokens(least);
}

}  // namespace

int useful_context(const ModelSpec& spec, const Settings& settings) {
  return std::min<int64_t>(
      {kUsefulContext, settings.session_len.value_or(spec.context), settings.cache_tokens.value_or(kUsefulContext)});
}

// The picture gives way down to a large one, then the context down to its floor, then the chunk, the picture again,
// the batch, and the context again.
Choice lower(Choice choice, const ModelSpec& spec, const Settings& settings, const Fits& fits) {
  const auto halve_chunk = [&](Choice& each, int least) {
    while (!settings.max_prefill_token_num && each.prefill_chunk > least && !fits(each)) each.prefill_chunk /= 2;
  };
  const auto halve_picture = [&](Choice& each, int least) {
    int& tokens = each.image_tokens;
    while (!settings.max_image_tokens && tokens > least && !fits(each)) tokens = std::max(tokens / 2, least);
  };
  halve_picture(choice, kLargePicture);
  if (fits(choice)) return choice;

  int longest = choice.session_len;
  if (spec.vision && !settings.session_len) {
    Choice roomy = choice;
    roomy.session_len = std::min(longest, kContextBesideEncoder);
    halve_chunk(roomy, 2 * kSmallChunk);
    halve_picture(roomy, kLargePicture / 2);
    halve_chunk(roomy, kSmallChunk);
    if (fits(roomy)) {
      roomy.session_len = longest_session(roomy, longest, fits);
      return roomy;
    }
  }
  if (!settings.session_len) choice.session_len = std::min(longest, kContextFloor);
  // A cache of a given size holds the same context whatever else is lowered, so only there does the context recover.
  if (!fits(choice) && !settings.cache_given()) longest = choice.session_len;
  halve_chunk(choice, kSmallChunk);
  halve_picture(choice, kSmallPicture);
  while (!settings.max_batch_size && choice.max_batch_size > 1 && !fits(choice)) choice.max_batch_size /= 2;
  if (!settings.session_len) choice.session_len = longest_session(choice, longest, fits);
  return choice;
}

std::tuple<bool, int, int, bool, int, int, int> merit(const Plan& plan, const ModelSpec& spec) {
  return {plan.fits,
          std::min(plan.session_len, kContextFloor),
          plan.max_batch_size,
          spec.vision && plan.session_len >= std::min(spec.context, kContextBesideEncoder),
          plan.prefill_chunk,
          plan.session_len,
          plan.images ? plan.images->tile_tokens : 0};
}

}  // namespace turbo
