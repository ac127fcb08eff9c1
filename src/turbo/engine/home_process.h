#pragma once

#include <unistd.h>

#include "turbo/core/error.h"

namespace turbo {

// The process that made an object. A forked child has the object's memory, but not its threads or its device, and
// its locks may be held for ever.
class HomeProcess {
 public:
  bool forked() const { return getpid() != id_; }
  void refuse_fork() const {
    require(!forked(), "this engine belongs to process ", id_, ", and cannot be used in a forked child: ",
            "create the engine after forking, or start processes with the 'spawn' method");
  }

 private:
  pid_t id_ = getpid();
};

}  // namespace turbo
