// What a process needs to notice trouble in any of its process sets, and to say so.
#pragma once

#include <cstdio>
#include <string>

#include "engine/health/control.h"
#include "engine/health/deadlock.h"

namespace hvd {

struct Alarms {
  Seconds stall_warning{}, stall_shutdown{};  // infinite for never
  bool warnings = true;
  bool tells_stacks = false;  // so that a rank answers even while it is busy
};

struct Health {
  const Alarms alarms;
  const int rank;
  Control control;
  DeadlockWatch deadlock{};

  void say(const std::string& message) const {
    std::fprintf(stderr, "[hvd] rank %d: %s\n", rank, message.c_str());
  }
  void warn(const std::string& message) const {
    if (alarms.warnings) say(message);
  }
};

}  // namespace hvd
