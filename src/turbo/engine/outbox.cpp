#include "turbo/engine/outbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <iterator>
#include <system_error>
#include <utility>

namespace turbo {
namespace {

template <class T>
void prepend(std::vector<T>&& earlier, std::vector<T>& later) {
  std::move(later.begin(), later.end(), std::back_inserter(earlier));
  later = std::move(earlier);
}

}  // namespace

Outbox::Outbox() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) fail("cannot open a channel for the engine's answers: ", std::generic_category().message(errno));
}

Outbox::~Outbox() { close(descriptor_); }

void Outbox::post(Update update) {
  const std::lock_guard lock(mutex_);
  if (const auto place = places_.find(update.request); place != places_.end()) {
    Update& waiting = updates_[place->second];
    prepend(std::move(waiting.tokens), update.tokens);
    prepend(std::move(waiting.logprobs), update.logprobs);
    waiting = std::move(update);
    return;
  }
  updates_.push_back(std::move(update));
  if (updates_.size() == 1) eventfd_write(descriptor_, 1);
  places_[updates_.back().request] = updates_.size() - 1;
}

std::vector<Update> Outbox::take() {
  home_.refuse_fork();
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  if (!updates_.empty()) eventfd_read(descriptor_, &count);
  places_.clear();
  return std::exchange(updates_, {});
}

}  // namespace turbo
