// What all the engines of a process share.
#pragma once

#include <cstdio>
#include <string>

#include "engine/health/control.h"
#include "engine/health/deadlock.h"
#include "engine/settings.h"
#include "trace/timeline.h"

namespace hvd {

struct Services {
  const Settings settings;
  const int rank;
  Control control;
  DeadlockWatch deadlock{};
  Timeline timeline{};

  void warn(const std::string& message) const {
    if (settings.warnings) std::fprintf(stderr, "[hvd] rank %d: %s\n", rank, message.c_str());
  }
};

}  // namespace hvd
