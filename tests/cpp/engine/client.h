#pragma once

#include <poll.h>

#include <map>

#include "engine/fake_device.h"
#include "turbo/engine/engine.h"

namespace turbo::test {

inline bool readable(const Outbox& outbox, int timeout_ms = 0) {
  pollfd entry{outbox.descriptor(), POLLIN, 0};
  return poll(&entry, 1, timeout_ms) == 1;
}

// Gathers the answers that come to one outbox.
struct Client {
  // Waits for the next updates.
  void read() {
    require(readable(*outbox, 300'000), "no update came in five minutes");
    for (const Update& update : outbox->take()) answers[update.request].add(update);
  }

  const Answer& await(RequestId id) {
    while (!answers[id].finish_reason) read();
    return answers[id];
  }

  void await_tokens(RequestId id, size_t count) {
    while (!answers[id].finish_reason && answers[id].tokens.size() < count) read();
  }

  std::shared_ptr<Outbox> outbox = std::make_shared<Outbox>();
  std::map<RequestId, Answer> answers;
};

}  // namespace turbo::test
